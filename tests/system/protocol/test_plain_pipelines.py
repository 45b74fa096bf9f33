"""Names, channels and calls, from a peer with nothing but pyzmq and msgpack."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import bridge
from tests.support.common import eventually
from tests.support.observe import is_empty


def transient(ask, data):
    return ask({"op": "export", "transient": True}, data)["result"]["ref"]["ref"]


def test_names(ask, attached):
    assert ask({"op": "lookup", "name": "w"})["error"]["code"] == "timed_out"
    first = ask({"op": "export", "name": "w"}, b"1")["result"]["ref"]
    with ThreadPoolExecutor(1) as pool:
        newer = {"op": "lookup", "name": "w", "newer_than": first["ref"], "wait_s": None}
        waiting = pool.submit(ask, newer)
        second = attached.to_dlpack(b"2", name="w")
        assert waiting.result(10)["result"] == {"ref": second.to_map()}
    assert ask({"op": "import", "ref": "w"})["data"] == b"2"
    assert ask({"op": "close", "ref": "w"})["ok"] and is_empty(attached)


def test_a_channel(ask, attached):
    opened = ask({"op": "open", "name": "c", "depth": 1})["result"]
    assert opened.keys() == {"channel", "depth", "overflow"}
    own, channel = {"channel": opened["channel"]}, attached.channel("c")
    first, second = transient(ask, b"1"), transient(ask, b"2")
    assert ask({"op": "send", "ref": first, **own})["ok"]
    assert ask({"op": "send", "ref": second, **own})["error"]["code"] == "timed_out"
    for ref in (first, attached.put(1, ttl_s=1).ref):
        assert (
            "not a transient export" in ask({"op": "send", "ref": ref, **own})["error"]["message"]
        )
    assert bytes(channel.receive()) == b"1"
    assert ask({"op": "send", "ref": second, **own})["ok"] and ask({"op": "finish", **own})["ok"]
    assert ask({"op": "receive", **own})["data"] == b"2"
    error = ask({"op": "receive", "wait_s": None, **own})["error"]
    assert (error["code"], error["reason"]) == ("channel_closed", "finished")
    assert ask({"op": "leave", **own})["ok"]
    assert ask({"op": "receive", **own})["error"]["reason"] == "left"


def test_calls_in_both_directions(ask, attached):
    own = {"channel": ask({"op": "open", "name": "c"})["result"]["channel"]}
    channel = attached.channel("c")
    sent = ask({"op": "send", "ref": transient(ask, b"?"), "request": True, **own})["result"]
    next(channel.requests()).reply(memoryview(b"!"))
    assert ask({"op": "receive", "call": sent["call"]})["data"] == b"!"
    assert ask({"op": "receive", "call": sent["call"]})["error"]["code"] == "request_failed"
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(channel.request, 1)
        call = ask({"op": "receive", "serve": True, "wait_s": 10, **own})["result"]["call"]
        assert ask({"op": "reply", "call": call, "error": "no"})["ok"]
        with pytest.raises(bridge.RequestFailed, match=r"^no$"):
            waiting.result(10)


def test_a_transient_export_ends_with_its_lease(ask, attached):
    transient(ask, b"never sent")
    eventually(lambda: is_empty(attached))


def test_an_item_that_nobody_can_open_does_not_block_the_next(ask, client):
    own = {"channel": ask({"op": "open", "name": "c"})["result"]["channel"]}
    for kind in ("arrow", "tree"):
        ref = ask({"op": "export", "kind": kind, "transient": True}, b"junk")["result"]["ref"]
        ask({"op": "send", "ref": ref["ref"], **own})
    (channel := client.channel("c")).send(1)
    for _ in range(2):
        with pytest.raises(bridge.BadRequest):
            channel.receive()
    assert channel.receive() == 1
