"""Moves a value's bytes between hosts on a bare TCP connection, straight into the arena.

Each side first signs both sides' random challenges, to prove that it has the cluster's key. Then
the client sends a `_Request`, and the server a `_Reply`. The bytes follow whichever has the layout.
"""

import hmac
import os
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import TypeVar

import msgspec

from bridge._native import ExportOptions, Region
from bridge.client.lowlevel import LowLevel
from bridge.common.endpoint import Remote
from bridge.errors import BadRequest, BridgeError, NotAuthorized, WorkerTimeout, WorkerUnavailable
from bridge.integrations.dask.cluster import Cluster, options_for
from bridge.integrations.dask.search import Attempt
from bridge.tensors.payload import Payload
from bridge.tensors.pieces import Pieces
from bridge.wire import encoding
from bridge.wire.descriptor import Layout, encode
from bridge.wire.limits import KEEP_ALIVE_IDLE_S, KEEP_ALIVE_PROBES
from bridge.wire.messages import Failure

T = TypeVar("T")

_CHALLENGE_BYTES = _SIGNATURE_BYTES = 32
_PIECE_BYTES = 1 << 20  # which stays in the CPU's cache between its two steps
_HUGE_PAGE_BYTES = 2 << 20  # a block gets its pages one of these at a time, as the data arrives
_LONGEST_WAIT_S = 3600.0


class _Request(msgspec.Struct):
    ref_id: str = ""  # to download
    key: str = ""  # of an upload
    layout: Layout | None = None


class _Reply(msgspec.Struct):
    """An upload has two: one when there is room, and one with the handle."""

    layout: Layout | None = None
    ref_id: str = ""
    error: Failure | None = None


class _Peer:
    def __init__(self, connection: socket.socket, cluster: Cluster, is_server: bool) -> None:
        self._socket, self._cluster = connection, cluster
        for option, value in (
            (socket.TCP_NODELAY, 1),
            (socket.TCP_KEEPIDLE, KEEP_ALIVE_IDLE_S),
            (socket.TCP_KEEPINTVL, KEEP_ALIVE_IDLE_S // KEEP_ALIVE_PROBES),
            (socket.TCP_KEEPCNT, KEEP_ALIVE_PROBES),
        ):
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.write(own := os.urandom(_CHALLENGE_BYTES))
        other, secret = self._read(_CHALLENGE_BYTES), cluster.keys.secret
        self.write(hmac.digest(secret, bytes([is_server]) + other + own, "sha256"))
        expected = hmac.digest(secret, bytes([not is_server]) + own + other, "sha256")
        if not hmac.compare_digest(self._read(_SIGNATURE_BYTES), expected):
            raise NotAuthorized(f"{connection.getpeername()[0]} does not have this cluster's key")

    def allow_for_room(self) -> None:
        """The other side may wait for room before it goes on."""
        limit_s = self._cluster.silence_limit_s + self._cluster.patience_s
        self._socket.settimeout(min(limit_s, _LONGEST_WAIT_S))

    def write(self, data: bytes | Region) -> None:
        """`sendall` would apply the time limit to all of it."""
        unsent = memoryview(data)
        while unsent:
            unsent = unsent[self._socket.send(unsent) :]

    def send(self, message: _Request | _Reply) -> None:
        self.write(len(encoded := encode(message)).to_bytes(4) + encoded)

    def receive(self, kind: type[T]) -> T:
        message = encoding.decode(self._read(int.from_bytes(self._read(4))), kind)
        if isinstance(message, _Reply) and message.error:
            raise encoding.to_error(message.error)
        return message

    def read_into(self, block: Region, on_piece: Callable[[], None] = lambda: None) -> None:
        bounds = range(-(block.address % _HUGE_PAGE_BYTES), block.size, _HUGE_PAGE_BYTES)
        for start, end in pairwise([0, *bounds[1:], block.size]):
            on_piece()
            if (piece := block.slice(start, end - start)).is_cold:
                piece.populate()
            self._fill(memoryview(piece))

    def await_close(self) -> None:
        self._socket.settimeout(None)
        self._socket.recv(1)

    def _read(self, size_bytes: int) -> bytes:
        self._fill(target := memoryview(bytearray(size_bytes)))
        return bytes(target)

    def _fill(self, target: memoryview) -> None:
        while target:
            if not (count := self._socket.recv_into(target)):
                raise ConnectionResetError("the connection has closed")
            target = target[count:]


class PlainServer(socketserver.ThreadingTCPServer):
    """The Dask workers of one host may share a port, since any of them can open any handle."""

    daemon_threads = allow_reuse_address = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, cluster: Cluster, place: Remote, store: Callable[[], LowLevel]) -> None:
        self._cluster, self._store = cluster, store
        self.address_family = socket.AF_INET6 if ":" in place.host else socket.AF_INET
        self.allow_reuse_port = bool(place.port)
        try:
            super().__init__((place.host, place.port), socketserver.BaseRequestHandler)
        except OSError as error:
            raise BadRequest(f"port: cannot listen at {place.url}: {error.strerror}") from None
        self.url = Remote(place.host, self.server_address[1]).url
        threading.Thread(target=self.serve_forever, name="bridge-plain", daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def finish_request(self, request: object, client_address: object) -> None:
        assert isinstance(request, socket.socket)
        request.settimeout(self._cluster.patience_s)
        with suppress(OSError, NotAuthorized):
            asked = (peer := _Peer(request, self._cluster, True)).receive(_Request)
            try:
                if asked.layout:
                    self._take(peer, asked.layout, options_for(asked.key))
                else:
                    self._give(peer, asked.ref_id)
            except BridgeError as error:
                peer.send(_Reply(error=encoding.to_failure(error)))

    def _give(self, peer: _Peer, ref_id: str) -> None:
        layout, buffers = self._store().open_on_host(ref_id)
        peer.send(_Reply(layout))
        peer.allow_for_room()
        for buffer in buffers:
            peer.write(buffer)

    def _take(self, peer: _Peer, layout: Layout, options: ExportOptions) -> None:
        """The handle lasts as long as the connection."""
        block = (here := self._store()).allocate_tree(layout.size_bytes)
        peer.send(_Reply())
        peer.read_into(block)
        ref_id = here.adopt(block, layout, options)
        del block
        try:
            peer.send(_Reply(ref_id=ref_id))
            peer.await_close()
        finally:
            here.discard(ref_id)


@contextmanager
def _translating(url: str) -> Iterator[None]:
    try:
        yield
    except BridgeError:
        raise
    except TimeoutError:
        raise WorkerTimeout(f"the host at {url} did not answer") from None
    except OSError as error:
        raise WorkerUnavailable(f"cannot reach {url}: {error.strerror or error}") from None


def _dial(cluster: Cluster, url: str, patience_s: float) -> socket.socket:
    place = cluster.remote(url)
    with _translating(url):
        return socket.create_connection((place.host, place.port), patience_s)


def download(
    cluster: Cluster, attempt: Attempt, allocate: Callable[[int], Region]
) -> tuple[Region, Layout]:
    """Copies the bytes from the socket straight into the block that `allocate` gives."""
    url = attempt.source.plain_url
    with _dial(cluster, url, attempt.patience_s) as connection, _translating(url):
        (peer := _Peer(connection, cluster, False)).send(_Request(attempt.source.ref_id))
        layout = peer.receive(_Reply).layout
        assert layout is not None
        peer.read_into(block := allocate(layout.size_bytes), attempt.on_progress)
        return block, layout


@contextmanager
def uploaded(cluster: Cluster, url: str, key: str, payload: Payload) -> Iterator[str]:
    """Copies the value to that host. The handle whose id it gives lasts until the block ends."""
    with _dial(cluster, url, min(cluster.silence_limit_s, _LONGEST_WAIT_S)) as connection:
        with _translating(url):
            peer = _Peer(connection, cluster, False)
            peer.send(_Request(key=key, layout=payload.layout))
            peer.allow_for_room()
            peer.receive(_Reply)
            payload.write_to(pieces := Pieces(_PIECE_BYTES, peer.write))
            pieces.finish()
            ref_id = peer.receive(_Reply).ref_id
        yield ref_id
