"""The messages between a worker and its supervisor. Neither ever waits to send one."""

import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec

_MESSAGE_BYTES = 8192
_BUFFER_BYTES = 4 << 20  # or as much as the system allows; a message takes under 1 KiB of it


class SupervisorSocket:
    """One end."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        end.setblocking(False)

    def send(self, topic: str, value: object = None, sockets: Sequence[socket.socket] = ()) -> bool:
        """False if the other end is too far behind. The sockets stay open while on their way."""
        message = msgspec.msgpack.encode((topic, value))
        try:
            socket.send_fds(self.socket, [message], [each.fileno() for each in sockets])
        except OSError:
            return False
        return True

    def receive(self) -> Iterator[tuple[str, Any, list[socket.socket]]]:
        with suppress(BlockingIOError):
            while True:
                message, fds, _, _ = socket.recv_fds(self.socket, _MESSAGE_BYTES, 1)
                topic, value = msgspec.msgpack.decode(message)
                yield topic, value, [socket.socket(fileno=fd) for fd in fds]
