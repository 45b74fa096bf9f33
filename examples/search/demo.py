"""Runs the service in `web.py` under gunicorn, and searches it: `python demo.py [WORKERS]`."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import bridge

HERE = Path(__file__).parent
PRODUCTS = 20_000


def ask(port: int, query: str) -> Any:
    connection = HTTPConnection("127.0.0.1", port, timeout=300)
    connection.request("GET", f"/?{query}")
    return json.load(connection.getresponse())


def search_every_worker(port: int, workers: int) -> set[str]:
    best: dict[int, str] = {}
    while len(best) < workers:
        answer = ask(port, "q=a+crimson+seat+made+of+wood")
        best[answer["worker"]] = answer["products"][0]["title"]
    return set(best.values())


def main(workers: int) -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        bridge.serve() as worker,
        bridge.connect(worker.endpoint) as client,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        subprocess.run([sys.executable, HERE / "catalogue.py", folder, str(PRODUCTS)], check=True)
        port = listener.getsockname()[1]
        options = ["--workers", str(workers), "--timeout", "300", "--log-level", "warning"]
        options += ["--bind", f"fd://{listener.fileno()}", "--chdir", str(HERE)]
        with subprocess.Popen(
            [sys.executable, "-m", "gunicorn", *options, "web:create()"],
            env=os.environ | {"BRIDGE_ENDPOINT": worker.endpoint, "CATALOGUE": folder},
            pass_fds=[listener.fileno()],
        ) as gunicorn:
            listener.close()  # so that asking fails if gunicorn does
            try:
                titles = search_every_worker(port, workers)
                shared_mib = client.stats().used_bytes >> 20
            finally:
                gunicorn.terminate()
    print(f"{workers} workers found {titles}, and share {shared_mib} MiB")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 4)
