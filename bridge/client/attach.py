"""Attaching to a local worker, and staying safely attached across `fork`."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from bridge import _native
from bridge.errors import BridgeError
from bridge.wire import encoding
from bridge.wire.messages import AttachGrant

_FORK_WAIT_S = 0.25  # for each worker; after that the child asks for itself, when it needs to
_TRIES = 3
_opening: set[socket.socket] = set()  # not yet in the hands of the native fork handlers


def attach(path: str, timeout_s: float | None) -> _native.Attachment:
    """Map the worker's segments. Raises `OSError`, `OtherBuild` or the worker's refusal."""
    with _grant(encoded := os.fsencode(path), timeout_s) as (peer, grant, (table_fd, arena_fd)):
        return _native.attach(
            table_fd, arena_fd, peer.fileno(), grant.area, grant.session, grant.token, encoded
        )


def ask_for_another_grant(
    attachment: _native.Attachment,
    use: Callable[[int, int, int, str], None],
    timeout_s: float | None,
) -> None:
    """For a forked child. Raises as `attach` does."""
    with _grant(attachment.socket_path, timeout_s) as (peer, grant, (_, arena_fd)):
        if not os.path.sameopenfile(arena_fd, attachment.arena_fd):
            raise OSError("another worker has taken its place")
        use(peer.fileno(), grant.area, grant.session, grant.token)


@contextmanager
def _grant(
    path: bytes, timeout_s: float | None
) -> Iterator[tuple[socket.socket, AttachGrant, list[int]]]:
    with ExitStack() as stack:
        for tries_left in range(_TRIES, -1, -1):
            try:
                found = stack.enter_context(_ask_for_grant(path, timeout_s))
                break
            except ConnectionResetError:  # as when the worker crashed just then
                if not tries_left:
                    raise
        yield found


@contextmanager
def _ask_for_grant(
    path: bytes, timeout_s: float | None
) -> Iterator[tuple[socket.socket, AttachGrant, list[int]]]:
    with socket.socket(socket.AF_UNIX) as peer, ExitStack() as descriptors:
        _opening.add(peer)
        descriptors.callback(_opening.discard, peer)
        peer.settimeout(timeout_s)
        peer.connect(path)
        data, segments, _, _ = socket.recv_fds(peer, 4096, 2)
        for fd in segments:
            descriptors.callback(os.close, fd)
            os.set_inheritable(fd, False)
        if not data:
            raise ConnectionResetError("the worker closed the attach socket")
        grant = encoding.decode(data, AttachGrant)
        if grant.error:
            raise encoding.to_error(grant.error)
        if len(segments) != 2:
            raise OSError("this process has no descriptors left for the segments")
        yield peer, grant, segments


def _before_fork() -> None:
    """Get the child a client area of its own, so that each side's pins end with that side.

    This covers attachments that only arrays keep alive, too. The native fork handlers do the rest,
    and keep the child's views valid even if this is interrupted.
    """
    slow = set()
    for attachment in _native.attachments():
        if attachment.socket_path in slow:
            continue
        try:
            attachment.require_worker()
            ask_for_another_grant(attachment, attachment.prepare_fork, _FORK_WAIT_S)
        except TimeoutError:
            slow.add(attachment.socket_path)
        except (OSError, BridgeError, _native.Detached):
            continue


def _after_fork_in_child() -> None:
    while _opening:
        _opening.pop().close()  # another thread's, whose closing we must not hide


os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
