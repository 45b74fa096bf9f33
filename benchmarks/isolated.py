"""Runs a command where there is no network but loopback: `python -m benchmarks.isolated COMMAND`.

Ray probes outside addresses as it starts, so it is only ever run like this.
"""

import os
import socket
import subprocess
import sys

_UNSHARE = ["unshare", "--net", "--map-root-user"]
_THEN = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def prefix() -> list[str] | None:
    """What to put before a command. None if this system does not allow it."""
    try:
        subprocess.run([*_UNSHARE, *_THEN, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return [*_UNSHARE, *_THEN]


def require() -> None:
    """Only interfaces that are up can carry anything, and only those have routes."""
    for _, name in socket.if_nameindex():
        shown = subprocess.check_output(["ip", "link", "show", "up", "dev", name])
        if shown and name != "lo":
            raise RuntimeError(f"this must run with no network but loopback, and {name} is up")


if __name__ == "__main__":
    os.execvp(_UNSHARE[0], [*_UNSHARE, *_THEN, *sys.argv[1:]])
