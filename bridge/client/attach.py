"""Attaching to a local worker, and staying safely attached across `fork`."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from bridge import _native
from bridge.errors import BridgeError
from bridge.wire import codec
from bridge.wire.messages import Seat

_WAIT_S = 5.0
_TRIES = 3
_opening: set[socket.socket] = set()  # not yet in the hands of the native fork handlers


def attach(path: str) -> _native.Attachment:
    """Map the worker's segments. Raises `OSError`, `ValueError` or the worker's refusal."""
    with _seat(encoded := os.fsencode(path)) as (peer, seat, (control_fd, arena_fd)):
        return _native.attach(
            control_fd, arena_fd, peer.fileno(), seat.board, seat.session, seat.token, encoded
        )


@contextmanager
def _seat(path: bytes) -> Iterator[tuple[socket.socket, Seat, list[int]]]:
    with ExitStack() as stack:
        for tries_left in range(_TRIES, -1, -1):
            try:
                found = stack.enter_context(_ask_for_seat(path))
                break
            except ConnectionResetError:  # as when the worker crashed just then
                if not tries_left:
                    raise
        yield found


@contextmanager
def _ask_for_seat(path: bytes) -> Iterator[tuple[socket.socket, Seat, list[int]]]:
    with socket.socket(socket.AF_UNIX) as peer, ExitStack() as descriptors:
        _opening.add(peer)
        descriptors.callback(_opening.discard, peer)
        peer.settimeout(_WAIT_S)
        peer.connect(path)
        data, segments, _, _ = socket.recv_fds(peer, 4096, 2)
        for fd in segments:
            descriptors.callback(os.close, fd)
            os.set_inheritable(fd, False)
        if not data:
            raise ConnectionResetError("the worker closed the attach socket")
        seat = codec.decode(data, Seat)
        if seat.error:
            raise codec.to_error(seat.error)
        if len(segments) != 2:
            raise OSError("this process has no descriptors left for the segments")
        yield peer, seat, segments


def _before_fork() -> None:
    """Get the child a seat of its own, so that each side's pins end with that side.

    This covers attachments that only arrays keep alive, too. The native fork handlers do the rest.
    """
    for attachment in _native.attachments():
        attachment.prepare_fork_without_seat()
        try:
            # A new worker may have taken over the path, and its seats are for another arena.
            attachment.require_worker()
            with _seat(attachment.socket_path) as (peer, seat, _):
                attachment.prepare_fork(peer.fileno(), seat.board, seat.session, seat.token)
        except (OSError, BridgeError, _native.Detached):
            continue


def _after_fork_in_child() -> None:
    while _opening:
        _opening.pop().close()  # another thread's, whose closing we must not hide


os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
