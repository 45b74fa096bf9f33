"""Tells systemd how a service of `Type=notify` stands. Elsewhere, it does nothing."""

import os
import socket

from bridge.worker.guard import log


def notify(state: str) -> None:
    if not (path := os.environ.get("NOTIFY_SOCKET")):
        return
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.settimeout(5)
            manager.sendto(state.encode(), "\0" + path[1:] if path[0] == "@" else path)
    except OSError as error:
        log.warning("could not tell systemd %r: %s", state, error)
