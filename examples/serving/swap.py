"""Replaces the model of the gunicorn service in `app.py` twice, while requests keep coming."""

import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from importlib import import_module

import bridge
from bridge.integrations.torch import put_module


def keep_asking(port: int, answers: list[int], stop: threading.Event) -> None:
    while not stop.is_set():
        connection = HTTPConnection("127.0.0.1", port, timeout=120)
        connection.request("GET", "/")
        if (response := connection.getresponse()).status != 200:
            raise RuntimeError(f"a request failed with status {response.status}")
        answers.append(int(response.read()))
        connection.close()


def swap_under_traffic(client: bridge.Client, port: int) -> set[int]:
    answers, stop = list[int](), threading.Event()
    with ThreadPoolExecutor(4) as pool:
        callers = [pool.submit(keep_asking, port, answers, stop) for _ in range(4)]
        for version in (1, 2, 3):
            if version > 1:
                put_module(client, import_module("app").make_model(version), "model")
            while answers.count(version**2) < 100 and not any(c.done() for c in callers):
                time.sleep(0.01)
        stop.set()
    for caller in callers:
        caller.result()
    return set(answers)


if __name__ == "__main__":
    with (
        bridge.serve() as worker,
        bridge.connect(worker.endpoint) as client,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        options = ["--workers", "3", "--preload", "--log-level", "warning"]
        options += ["--bind", f"fd://{listener.fileno()}", "--chdir", os.path.dirname(__file__)]
        with subprocess.Popen(
            [sys.executable, "-m", "gunicorn", *options, "app"],
            env=os.environ | {"BRIDGE_ENDPOINT": worker.endpoint},
            pass_fds=[listener.fileno()],
        ) as gunicorn:
            try:
                answers = swap_under_traffic(client, listener.getsockname()[1])
            finally:
                gunicorn.terminate()
    print(f"No request failed, and the answers were {sorted(answers)}")
