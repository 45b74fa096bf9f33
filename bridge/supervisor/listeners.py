"""The listening TCP sockets."""

import errno
import socket
from contextlib import ExitStack

from bridge.common.endpoint import Remote


def on_ports(stack: ExitStack, url: str) -> list[tuple[str, socket.socket]]:
    """For requests, and on the next port for events. Port 0 takes any free pair."""
    wanted = Remote.parse(url, "listen")
    host = "0.0.0.0" if wanted.host == "*" else wanted.host
    family, *_, address = socket.getaddrinfo(host, wanted.port, type=socket.SOCK_STREAM)[0]
    for tries_left in range(20, -1, -1):
        with ExitStack() as pair:
            first = pair.enter_context(_on_port(family, str(address[0]), wanted.port))
            try:
                second = pair.enter_context(
                    _on_port(family, str(address[0]), first.getsockname()[1] + 1)
                )
            except (OSError, OverflowError) as error:
                if wanted.port or not tries_left:
                    raise OSError(
                        errno.EADDRINUSE, f"the port after {url}, for events: {error}"
                    ) from None
                continue
            stack.push(pair.pop_all())
            break
    return [(Remote(*listener.getsockname()[:2]).url, listener) for listener in (first, second)]


def _on_port(family: socket.AddressFamily, host: str, port: int) -> socket.socket:
    listener = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    listener.setblocking(False)
    return listener
