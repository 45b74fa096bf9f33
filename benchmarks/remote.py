"""64 MiB each way over loopback TCP, beside one plain pyzmq frame."""

import tempfile
import warnings
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import zmq

import bridge
from benchmarks.measure import repeat, second_process, warm
from benchmarks.systems import LARGEST, touch
from bridge.common import keys


def _echo(pipe: Connection, secret: bytes | None) -> None:
    """Takes an array, or gives one."""
    array, socket = np.ones(LARGEST, np.uint8), zmq.Context().socket(zmq.REP)
    if secret:
        socket.curve_server, socket.curve_secretkey = True, secret
    pipe.send(socket.bind_to_random_port("tcp://127.0.0.1"))
    while True:
        socket.send(b"" if len(socket.recv(copy=False)) else array.data, copy=False)


def transfers(encrypted: bool, budget_s: float) -> list[float]:
    """Microseconds to upload by Bridge and by pyzmq, and then to download by each."""
    array, (public, secret) = np.ones(LARGEST, np.uint8), zmq.curve_keypair()
    with (
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(action="ignore", category=bridge.FallbackWarning),
        second_process(_echo, secret if encrypted else None) as pipe,
        zmq.Context() as context,
        context.socket(zmq.REQ) as socket,
    ):
        worker_side: dict[str, Any] = {"insecure": True}
        client_side: dict[str, Any] = {}
        if encrypted:
            socket.curve_serverkey = public
            socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
            shown, kept = keys.create(f"{folder}/both")
            worker_side = {"secret_key": kept, "authorized_keys": shown}
            client_side = {"client_key": kept, "worker_key": shown}
        socket.connect(f"tcp://127.0.0.1:{pipe.recv()}")

        def ask(data: Any) -> Any:
            socket.send(data, copy=False)
            return np.frombuffer(socket.recv(copy=False).buffer, np.uint8)

        with (
            bridge.serve(capacity="1GiB", listen="tcp://127.0.0.1:0", **worker_side) as worker,
            bridge.connect(worker.listen, **client_side) as client,
        ):
            ref = client.put(array)
            steps = (
                lambda: client.close(client.put(array)),
                lambda: ask(array),
                lambda: touch(client.get(ref)),
                lambda: touch(ask(b"")),
            )
            return [warm(repeat(step, budget_s)) for step in steps]
