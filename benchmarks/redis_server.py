"""A Redis server for one benchmark, on a Unix socket and with nothing saved."""

import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path


def is_installed() -> bool:
    if not (found := shutil.which("redis-server")):
        print("Leaving Redis out: there is no redis-server", file=sys.stderr)
    return bool(found)


def start(stack: ExitStack, folder: str) -> str:
    """Gives its socket's path."""
    path = f"{folder}/redis"
    command = ["redis-server", "--port", "0", "--unixsocket", path, "--save", "", "--dir", folder]
    server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
    stack.callback(server.terminate)
    while not Path(path).exists() and server.poll() is None:
        time.sleep(0.01)
    return path
