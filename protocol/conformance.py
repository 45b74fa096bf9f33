"""Checks a worker against the specification. Needs only pyzmq and msgpack.

It uses names of its own and closes what it makes, so the worker may be in use.
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgpack
import zmq
import zmq.auth

VECTORS = json.loads(Path(__file__).with_name("vectors.json").read_text())
CHOSEN = VECTORS["chosen"]
WAIT_MS = 10_000
TTL_S = 3600  # only to clean up after a check that fails, so longer than the slowest run


class Failed(Exception):
    pass


def expect(found: Any, wanted: Any) -> None:
    """A map may have further keys."""
    if isinstance(wanted, dict) and isinstance(found, dict):
        for key, value in wanted.items():
            expect(found.get(key, f"no {key!r} in {found}"), value)
    elif found != wanted:
        raise Failed(f"expected {wanted!r:.200}, got {found!r:.300}")


class Peer:
    """One session."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.session = os.urandom(16).hex()
        self.socket = self.dial(zmq.DEALER, options.endpoint)
        self.piece = b""  # of the last reply

    def dial(self, kind: int, url: str) -> "zmq.Socket[bytes]":
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
        socket.linger, socket.rcvtimeo, socket.ipv6 = 0, WAIT_MS, True
        if self.options.client_key:
            public, secret = zmq.auth.load_certificate(self.options.client_key)
            socket.curve_publickey, socket.curve_secretkey = public, secret or b""
            socket.curve_serverkey = zmq.auth.load_certificate(self.options.worker_key)[0]
        socket.connect(url)
        return socket

    def send(self, op: str, *piece: bytes, **fields: Any) -> None:
        header = msgpack.packb({"op": op, "session": self.session, **fields})
        self.socket.send_multipart([header, *piece])

    def reply(self) -> Any:
        header, *pieces = self.socket.recv_multipart()
        self.piece = b"".join(pieces)
        return msgpack.unpackb(header)

    def ask(self, op: str, *piece: bytes, **fields: Any) -> Any:
        self.send(op, *piece, **fields)
        expect((reply := self.reply()).get("error"), None)
        return reply["result"]

    def refused(self, error: str, op: str, *piece: bytes, **fields: Any) -> None:
        """`error` is a code, and perhaps a reason."""
        self.send(op, *piece, **fields)
        expect(self.reply(), {"error": dict(zip(("code", "reason"), error.split(), strict=False))})

    def export(self, data: bytes, **fields: Any) -> Any:
        return self.ask("export", data, ttl_s=TTL_S, **fields)["ref"]["ref"]

    def read(self, op: str, data: bytes, **fields: Any) -> Any:
        result = self.ask(op, **fields)
        expect(self.piece, data)
        return result


def replay(peer: Peer) -> list[tuple[Any, bytes]]:
    """Each exchange of the vectors, with its reply as if the handle had the vectors' id."""
    stand_in = actual = VECTORS["id"].encode()
    replies = []
    for exchange in VECTORS["exchanges"]:
        frames = [bytes.fromhex(frame) for frame in exchange["request_frames"]]
        peer.socket.send_multipart([frames[0].replace(stand_in, actual), *frames[1:]])
        header, *pieces = peer.socket.recv_multipart()
        if ref := msgpack.unpackb(header).get("result", {}).get("ref"):
            actual = ref["ref"].encode()
        expect([piece.hex() for piece in pieces], exchange["reply_frames"][1:])
        replies.append((exchange, header.replace(actual, stand_in)))
    return replies


def check_vectors(peer: Peer, _: Peer) -> None:
    for exchange, header in replay(peer):
        wanted = exchange["reply"]
        if error := wanted.get("error"):
            wanted = wanted | {"error": {k: v for k, v in error.items() if k != "message"}}
        expect(msgpack.unpackb(header), wanted)


def replay_dialogue(peer: Peer, exchanges: list[Any]) -> list[Any]:
    """Each reply, with the vectors' values in place of those that either side chooses."""
    actual: dict[tuple[str, Any], Any] = {}

    def each_value(tree: Any, change: Callable[[str, Any], Any], key: str = "") -> Any:
        if isinstance(tree, dict):
            return {name: each_value(item, change, name) for name, item in tree.items()}
        return change("arena" if key == "retry" else key, tree)

    def to_actual(key: str, value: Any) -> Any:
        if key in ("session", "name"):
            actual.setdefault((key, value), f"{value}-{os.urandom(8).hex()}")
        return actual[key, value] if key in (*CHOSEN, "session", "name") else value

    def as_wanted(found: Any, wanted: Any, key: str = "") -> Any:
        if isinstance(found, dict) and isinstance(wanted, dict) and key != "settings":
            return {name: as_wanted(item, wanted.get(name), name) for name, item in found.items()}
        if key in CHOSEN and wanted is not None:
            expect(found, actual.setdefault((key, wanted), found))
        return wanted if key in (*CHOSEN, *VECTORS["may_differ"]) else found

    replies = []
    for exchange in exchanges:
        pieces = map(bytes.fromhex, exchange["request_frames"][1:])
        request = each_value(exchange["request"], to_actual)
        peer.socket.send_multipart([msgpack.packb(request), *pieces])
        replies.append(as_wanted(peer.reply(), exchange["reply"]))
        expect(peer.piece.hex(), "".join(exchange["reply_frames"][1:]))
    return replies


def check_dialogues(peer: Peer, _: Peer) -> None:
    for exchanges in VECTORS["dialogues"].values():
        for exchange, reply in zip(exchanges, replay_dialogue(peer, exchanges), strict=True):
            expect(reply, exchange["reply"])


def check_the_handshake(peer: Peer, _: Peer) -> None:
    welcome = peer.ask("hello", from_the_future=[1])
    expect((welcome["version"], len(welcome["arena"])), (1, 16))
    expect(welcome["max_frame_bytes"] >= 1024 and welcome["lease_s"] > 0, True)
    peer.refused("bad_request", "hello", v=1000)


def check_framing(peer: Peer, _: Peer) -> None:
    with peer.dial(zmq.REQ, peer.options.endpoint) as socket:
        socket.send(msgpack.packb({"op": "ping", "id": 7}))
        expect(msgpack.unpackb(socket.recv()), {"id": 7, "ok": True})
        socket.send(b"\xc1")
        expect(msgpack.unpackb(socket.recv()), {"id": 0, "error": {"code": "bad_request"}})
    peer.refused("bad_request", "export", b"two", b"pieces")
    peer.refused("bad_request", "close", ref=5)
    peer.refused("not_authorized", "loan", kind="dlpack", size_bytes=1)


def check_descriptions(peer: Peer, _: Peer) -> None:
    for data, dtype, shape in ((b"", "int8", [0, 3]), (bytes(8), "datetime64[s]", [])):
        ref = peer.export(data, dtype=dtype, shape=shape)
        expect(peer.read("import", data, ref=ref, take=True)["ref"], {"shape": shape})
    peer.refused("unsupported_type", "export", bytes(8), dtype="object")
    peer.refused("bad_request", "export", b"", metadata={"a": b"bytes"})
    peer.refused("max_bytes_exceeded", "export", size_bytes=peer.ask("hello")["max_bytes"] + 1)


def check_pieces(peer: Peer, other: Peer) -> None:
    transfer = peer.ask("export", b"ab", size_bytes=5)["transfer"]
    peer.refused("bad_request", "write", b"e", transfer=transfer, offset=4)
    other.refused("bad_request", "write", b"cde", transfer=transfer, offset=2)
    ref = peer.ask("write", b"cde", transfer=transfer, offset=2)["ref"]["ref"]
    transfer = other.read("import", b"abc", ref=ref, take=True, piece_bytes=3)["transfer"]
    peer.read("import", b"abcde", ref=ref)
    other.read("read", b"de", transfer=transfer, offset=3)
    peer.refused("zero_copy_handle_not_found", "close", ref=ref, take=True)


def check_names(peer: Peer, other: Peer) -> None:
    peer.refused("timed_out", "lookup", name=(name := f"conformance-{peer.session}"))
    first = peer.export(b"1", name=name)
    expect(other.ask("lookup", name=name), {"ref": {"ref": first}})
    other.send("lookup", name=name, newer_than=first, wait_s=None)
    second = peer.export(b"2", name=name)
    expect(other.reply(), {"result": {"ref": {"ref": second}}})
    other.refused("zero_copy_handle_not_found", "import", ref=first)
    other.read("import", b"2", ref=name, take=True)


def check_the_list_of_names(peer: Peer, _: Peer) -> None:
    first, second = names = [f"conformance-{peer.session}/{letter}" for letter in "ab"]
    refs = [peer.export(b"", name=name) for name in reversed(names)]
    expect(peer.ask("names", prefix=first[:-1]), {"names": names, "more": False})
    expect(peer.ask("names", prefix=first[:-1], after=first)["names"], [second])
    for ref in refs:
        peer.ask("close", ref=ref)


def check_locks(peer: Peer, other: Peer) -> None:
    name, ticket = f"conformance-{peer.session}", int(peer.session[:12], 16)
    peer.ask("lock", name=name, ticket=ticket)
    other.refused("timed_out", "lock", name=name, ticket=ticket + 1)
    other.refused("timed_out", "lock", name=name, ticket=ticket + 2, stay=True)
    expect(other.ask("unlock", ticket=ticket), {"was_held": False})
    expect(peer.ask("unlock", ticket=ticket), {"was_held": True})
    peer.refused("timed_out", "lock", name=name, ticket=ticket + 3)
    other.ask("lock", name=name, ticket=ticket + 2)
    other.ask("bye")
    peer.ask("lock", name=name, ticket=ticket + 4)


def check_caches(peer: Peer, other: Peer) -> None:
    cache, key = peer.ask("cache", name="conformance")["cache"], peer.session
    expect("conformance" in [own["name"] for own in peer.ask("caches")["caches"]], True)
    expect(other.ask("find", cache=cache, key=key), {"ref": None})
    for data in (b"1", b"2"):
        peer.export(data, cache=cache, key=key)
    peer.ask("bye")
    other.read("import", b"2", ref=other.ask("find", cache=cache, key=key)["ref"])
    expect(key in other.ask("keys", cache=cache)["keys"], True)
    for existed in (True, False):
        expect(other.ask("erase", cache=cache, key=key), {"existed": existed})


def check_setting_a_default(peer: Peer, other: Peer) -> None:
    entry = {"cache": peer.ask("cache", name="conformance")["cache"], "key": peer.session}
    for data, is_own in ((b"1", True), (b"2", False)):
        ref = peer.export(data, transient=True)
        expect(peer.ask("set_default", ref=ref, **entry), {"is_own": is_own})
    other.read("import", b"1", ref=other.ask("find", **entry)["ref"])
    other.ask("erase", **entry)


def check_builds(peer: Peer, other: Peer) -> None:
    name = f"conformance-{peer.session}"
    ticket = int(peer.session[:12], 16)
    cache = peer.ask("cache", name="conformance")["cache"]
    shelf = {"key": name, "cache": cache, "has_entry": True}
    turn = {"lock": name, "label": name}
    for data in (b"old", b"new"):
        expect(peer.ask("build", ticket=ticket, **turn), {"is_granted": True})
        expect(other.ask("build", ticket=ticket + 1, **turn), {"is_building": True})
        peer.refused("bad_request", "build", ticket=ticket + 2, within=[ticket], **turn)
        ref = peer.export(data, transient=True)
        manifest = [name, data, time.time(), 0.0]
        peer.ask("keep", shelf=shelf, ref=ref, manifest=manifest, ticket=ticket)
    versions = other.ask("versions", shelf=shelf)
    other.read("import", b"new", ref=versions["front"][0])
    other.ask("use", shelf=shelf, ref=versions["behind"][0][0], to_front=True)
    other.read("import", b"old", ref=other.ask("find", cache=cache, key=name)["ref"])
    expect(type(other.ask("built")["entries"][0]["function"]), str)
    other.ask("erase", cache=cache, key=name)
    expect(other.ask("versions", shelf=shelf), {"front": None, "behind": []})


def check_channels(peer: Peer, other: Peer) -> None:
    name = f"conformance-{peer.session}"
    own = peer.ask("open", name=name, depth=1)["channel"]
    other.refused("bad_request", "open", name=name, depth=2)
    theirs = other.ask("open", name=name, group="g")["channel"]
    peer.ask("groups", channel=own, count=1)
    peer.ask("send", channel=own, ref=peer.export(b"1", transient=True))
    peer.refused("timed_out", "send", channel=own, ref=(ref := peer.export(b"2", transient=True)))
    other.read("receive", b"1", channel=theirs)
    peer.ask("send", channel=own, ref=ref)
    peer.ask("finish", channel=own)
    other.read("receive", b"2", channel=theirs)
    other.refused("channel_closed finished", "receive", channel=theirs)
    peer.ask("delete", channel=own)
    other.refused("channel_closed deleted", "receive", channel=theirs)


def check_durable_groups_and_senders(peer: Peer, other: Peer) -> None:
    name = f"conformance-{peer.session}"
    own = peer.ask("open", name=name, senders=2)["channel"]
    first = other.ask("open", name=name, group="g", durable=True, depth=1)
    other.ask("leave", channel=first["channel"])
    peer.ask("send", channel=own, ref=peer.export(b"1", transient=True))
    expect("'g'" in peer.ask("channel", channel=own)["full"], True)
    theirs = other.ask("open", name=name, group="g")["channel"]
    peer.ask("finish", channel=own)
    other.read("receive", b"1", channel=theirs)
    peer.ask("send", channel=own, ref=peer.export(b"2", transient=True))
    other.ask("finish", channel=theirs)
    other.ask("delete_group", channel=theirs)
    other.refused("channel_closed deleted", "receive", channel=theirs)
    expect(peer.ask("channel", channel=own)["stats"]["dropped"], 1)
    peer.refused("channel_closed finished", "receive", channel=own)
    peer.ask("delete", channel=own)


def check_a_second_run(peer: Peer, other: Peer) -> None:
    name = f"conformance-{peer.session}"
    first = peer.ask("open", name=name)["channel"]
    peer.ask("finish", channel=first)
    late = other.ask("open", name=name)
    expect(other.ask("reopen", channel=late["channel"])["is_open"], False)
    peer.ask("leave", channel=first)
    other.ask("send", channel=late["channel"], ref=other.export(b"1", transient=True))
    other.read("receive", b"1", channel=late["channel"])
    other.ask("delete", channel=late["channel"])


def check_giving_back(peer: Peer, other: Peer) -> None:
    name = f"conformance-{peer.session}"
    own, theirs = (p.ask("open", name=name)["channel"] for p in (peer, other))
    peer.ask("send", channel=own, ref=peer.export(b"1", transient=True))
    receipt = peer.read("receive", b"1", channel=own, keep=True)["receipt"]
    peer.ask("give_back", channel=own, ref=receipt)
    receipt = other.read("receive", b"1", channel=theirs, keep=True)["receipt"]
    other.ask("give_back", channel=theirs, ref=receipt, set_aside=True)
    (aside,) = peer.ask("names", prefix=f"set-aside/{name}/")["names"]
    peer.read("import", b"1", ref=aside, take=True)
    expect(peer.ask("channel", channel=own)["stats"], {"queued": 0, "dropped": 0, "set_aside": 1})
    peer.ask("delete", channel=own)


def check_claims(peer: Peer, other: Peer) -> None:
    name = f"conformance-{peer.session}"
    own, theirs = (p.ask("open", name=name)["channel"] for p in (peer, other))
    for data in (b"1", b"2"):
        peer.ask("send", channel=own, ref=peer.export(data, transient=True))
    peer.ask("requeue", claim=peer.read("receive", b"1", channel=own, claim=True)["claim"])
    other.read("receive", b"1", channel=theirs, claim=True)
    second = peer.read("receive", b"2", channel=own, claim=True)["claim"]
    expect([peer.ask("ack", claim=second)["was_held"] for _ in range(2)], [True, False])
    other.ask("bye")
    peer.read("receive", b"1", channel=own, claim=True)
    counts = {"queued": 0, "claimed": 1, "dropped": 0, "redelivered": 2, "set_aside": 0}
    expect(peer.ask("channel", channel=own)["stats"], counts)
    peer.ask("delete", channel=own)


def check_calls(peer: Peer, other: Peer) -> None:
    own, theirs = (p.ask("open", name=f"conformance-{peer.session}") for p in (peer, other))

    def call() -> tuple[str, str]:
        ref = peer.export(b"?", transient=True)
        sent = peer.ask("send", channel=own["channel"], ref=ref, request=True)
        served = other.read("receive", b"?", channel=theirs["channel"], serve=True)
        return sent["call"], served["call"]

    sent, served = call()
    other.ask("reply", call=served, ref=other.export(b"!", transient=True))
    peer.read("receive", b"!", call=sent)
    sent, served = call()
    other.ask("reply", call=served, error="no")
    peer.refused("request_failed failed", "receive", call=sent)
    sent, _ = call()
    other.ask("bye")
    peer.refused("request_failed died", "receive", call=sent, wait_s=5)
    peer.ask("delete", channel=own["channel"])


def check_listing_and_cancelling(peer: Peer, _: Peer) -> None:
    expect(peer.ask("pinned", limit=0)["blocks"], [])
    ref = peer.export(b"x", id=1)
    expect(any(holder["handles"] for holder in peer.ask("activity", keep_s=0)["holders"]), True)
    expect(peer.ask("stats")["handles"] > 0 and len(peer.ask("list", limit=1)["entries"]), 1)
    peer.ask("cancel", request=1)
    peer.refused("zero_copy_handle_not_found", "import", ref=ref)
    channel = peer.ask("open", name=(name := f"conformance-{peer.session}"))["channel"]
    expect(name in [entry["name"] for entry in peer.ask("channels")["channels"]], True)
    peer.ask("delete", channel=channel)
    peer.ask("leave", channel=channel)
    peer.refused("channel_closed left", "receive", channel=channel)


def check_retries(peer: Peer, _: Peer) -> None:
    retry = peer.ask("hello")["arena"]
    ref = peer.export(b"x", id=1, transient=True)
    expect(peer.export(b"x", id=1, transient=True, retry=retry), ref)
    channel = peer.ask("open", name=f"conformance-{peer.session}")["channel"]
    for again in ("", retry):
        peer.ask("send", channel=channel, ref=ref, id=2, retry=again)
    for again in ("", retry):
        item = peer.read("receive", b"x", channel=channel, keep=True, id=3, retry=again)
    peer.ask("release", receipt=item["receipt"])
    peer.refused("timed_out", "receive", channel=channel)
    peer.ask("delete", channel=channel)
    peer.refused("worker_unavailable", "ping", retry="0" * 16)


def check_a_retry_on_a_new_socket(peer: Peer, other: Peer) -> None:
    """As against a slow worker, which reads the first copy of the request last."""
    name, retry = f"conformance-{peer.session}", peer.ask("hello")["arena"]
    own, theirs = peer.ask("open", name=name, group="g"), other.ask("open", name=name)
    for data in (b"1", b"2"):
        other.ask("send", channel=theirs["channel"], ref=other.export(data, transient=True))
    peer.socket.close()
    time.sleep(0.2)  # for a worker that takes this for a death to act on it
    request = {"channel": own["channel"], "keep": True, "id": 1}
    with peer.dial(zmq.DEALER, peer.options.endpoint) as peer.socket:
        item = peer.read("receive", b"1", retry=retry, **request)
    peer.socket = peer.dial(zmq.DEALER, peer.options.endpoint)
    peer.refused("bad_request", "receive", **request)
    peer.ask("release", receipt=item["receipt"], take=True)
    peer.read("receive", b"2", channel=own["channel"])
    peer.ask("delete", channel=own["channel"])


def check_an_abandoned_receive_loses_nothing(peer: Peer, other: Peer) -> None:
    own, theirs = (
        p.ask("open", name=f"conformance-{peer.session}")["channel"] for p in (peer, other)
    )
    for data in (b"abc", b"next"):
        peer.ask("send", channel=own, ref=peer.export(data, transient=True))
    other.ask(
        "cancel", transfer=other.read("receive", b"a", channel=theirs, piece_bytes=1)["transfer"]
    )
    other.read("receive", b"abc", channel=theirs, keep=True, id=1)
    other.ask("cancel", request=1)
    other.read("receive", b"a", channel=theirs, piece_bytes=1)
    other.ask("bye")
    theirs = other.ask("open", name=f"conformance-{peer.session}")["channel"]
    kept = other.read("receive", b"abc", channel=theirs, keep=True)
    other.ask("bye")
    for data in (b"abc", b"next"):
        peer.read("receive", data, channel=own)
    other.refused("zero_copy_handle_not_found", "release", receipt=kept["receipt"], take=True)
    peer.ask("delete", channel=own)


def check_every_request_gets_its_reply(peer: Peer, other: Peer) -> None:
    refs = [peer.export(number.to_bytes(2)) for number in range(3000)]
    for number, ref in enumerate(refs):
        other.send("import", ref=ref, take=True, id=number)
    for _ in refs:
        reply = other.reply()
        expect(reply.get("error"), None)
        expect(other.piece, reply["id"].to_bytes(2))


def check_a_lease_ends_transient_handles(peer: Peer, other: Peer) -> None:
    transient, lasting = peer.export(b"", transient=True), peer.export(b"")
    peer.ask("bye")
    other.refused("zero_copy_handle_not_found", "import", ref=transient)
    other.ask("close", ref=lasting, take=True)


def check_events(peer: Peer, _: Peer) -> None:
    url = peer.options.endpoint
    host, port = url.rpartition(":")[::2]
    url = f"{host}:{int(port) + 1}" if url.startswith("tcp://") else f"{url}.pub"
    with peer.dial(zmq.SUB, url) as events:
        events.subscribe("bridge.")
        events.subscribe(sync := f"sync.{peer.session}".encode())
        while events.recv_multipart()[0] != sync:
            pass
        peer.ask("close", ref=(ref := peer.export(b"abc", correlation_id=9)))
        own: list[Any] = []
        deadline = time.monotonic() + WAIT_MS / 1000
        while len(own) < 2 and time.monotonic() < deadline:
            topic, body = events.recv_multipart()
            if topic != sync and (event := msgpack.unpackb(body))["metadata"]["ref"] == ref:
                own.append(event)
    names = ["bridge.zero_copy.fallback", "bridge.zero_copy.close"]
    expect([event["name"] for event in own], names)
    expect(own[0], {"measurements": {"bytes": 3}, "metadata": {"correlation_id": 9}})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("endpoint", help="ipc://PATH or tcp://HOST:PORT")
    parser.add_argument("--client-key", help="a .key_secret file, for CURVE")
    parser.add_argument("--worker-key", help="the worker's .key file")
    options = parser.parse_args()
    checks: dict[str, Callable[[Peer, Peer], None]] = {
        name[6:].replace("_", " "): check for name, check in globals().items() if "check_" in name
    }
    failures = 0
    for name, check in checks.items():
        try:
            peers = Peer(options), Peer(options)
            check(*peers)
            print(f"ok      {name}")
        except zmq.ZMQError as error:
            print(f"FAILED  {name}: no answer from {options.endpoint} ({error})")
            return 1
        except (Failed, LookupError, TypeError, ValueError) as error:
            failures += 1
            print(f"FAILED  {name}: {error!r}")
        for peer in peers:
            peer.send("bye")
            peer.socket.close(WAIT_MS)
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
