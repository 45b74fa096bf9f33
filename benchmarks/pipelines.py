"""A stream through a channel, and a request with its reply, each beside the usual way."""

import multiprocessing
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import zmq

import bridge
from benchmarks.measure import repeat, second_process, warm
from benchmarks.systems import touch

_DEPTH = 64
_BATCH = 1000  # items between acknowledgements


def _consume(pipe: Connection, source: Any) -> None:
    receive = bridge.connect(source).channel("c").receive if isinstance(source, str) else source.get
    while True:
        pipe.send(sum(int(receive()[0]) for _ in range(_BATCH)))


def stream(budget_s: float) -> tuple[float, float]:
    """Microseconds for each 4 KiB array, by a channel and by a queue of the same depth."""
    array = np.ones(4096, np.uint8)

    def each_us(send: Callable[[Any], None], source: Any) -> float:
        def batch() -> None:
            for _ in range(_BATCH):
                send(array)
            if pipe.recv() != _BATCH:
                raise RuntimeError("the stream did not arrive whole")

        with second_process(_consume, source) as pipe:
            batch()
            return warm(repeat(batch, budget_s)) / _BATCH

    queue = multiprocessing.get_context("spawn").Queue(_DEPTH)
    with bridge.serve(capacity="1GiB") as worker, bridge.connect(worker.endpoint) as client:
        ours = each_us(client.channel("c", depth=_DEPTH).send, worker.endpoint)
        return ours, each_us(queue.put, queue)


def _count(pipe: Connection, source: Any, count: int) -> None:
    receive = bridge.connect(source).channel("c").receive if isinstance(source, str) else source.get
    while True:
        pipe.send((sum(len(receive()) for _ in range(count)), time.process_time()))


def message_cpu(steps: int, budget_s: float) -> tuple[float, float]:
    """CPU microseconds for a small dict, or a list of them, by a channel and by a queue.

    They are those of the sender and the receiver together.
    """
    dicts = [
        {"obs": np.ones(4, np.float32), "action": 1, "reward": 0.5, "done": False}
        for _ in range(steps)
    ]
    message, count = dicts if steps > 1 else dicts[0], max(5 * _BATCH // steps, 2 * _DEPTH)

    def each_us(send: Callable[[Any], None], source: Any) -> float:
        totals_s: list[float] = []

        def batch() -> None:
            for _ in range(count):
                send(message)
            length, receiver_s = pipe.recv()
            totals_s.append(receiver_s + time.process_time())
            if length != count * len(message):
                raise RuntimeError("the messages did not arrive whole")

        with second_process(_count, source, count) as pipe:
            batch()
            repeat(batch, budget_s)
        return 1e6 * warm(list(np.diff(totals_s))) / count

    queue = multiprocessing.get_context("spawn").Queue(_DEPTH)
    with bridge.serve(capacity="1GiB") as worker, bridge.connect(worker.endpoint) as client:
        ours = each_us(client.channel("c", depth=_DEPTH).send, worker.endpoint)
        return ours, each_us(queue.put, queue)


def _serve_channel(_: Connection, endpoint: str) -> None:
    result = np.ones(1 << 20, np.uint8)
    for request in bridge.connect(endpoint).channel("c").requests():
        result[0] = touch(request.value)
        request.reply(result)


def _serve_socket(_: Connection, endpoint: str) -> None:
    result, socket = np.ones(1 << 20, np.uint8), zmq.Context().socket(zmq.REP)
    socket.connect(endpoint)
    while True:
        result[0] = touch(socket.recv_pyobj())
        socket.send_pyobj(result, protocol=5)


def request(budget_s: float) -> tuple[float, float]:
    """Microseconds to send 1 MiB and get 1 MiB back, both from ordinary memory."""
    array = np.ones(1 << 20, np.uint8)

    def each_us(ask: Callable[[Any], Any], server: Callable[..., None], endpoint: str) -> float:
        def call() -> None:
            array[0] = 1 + array[0] % 250
            if touch(ask(array)) != array[0]:
                raise RuntimeError("the reply is another request's")

        with second_process(server, endpoint):
            call()
            return warm(repeat(call, budget_s))

    with (
        bridge.serve(capacity="1GiB") as worker,
        bridge.connect(worker.endpoint) as client,
        tempfile.TemporaryDirectory(dir="/tmp") as directory,
        zmq.Context() as context,
        context.socket(zmq.REQ) as socket,
    ):

        def ask_socket(x: Any) -> Any:
            socket.send_pyobj(x, protocol=5)
            return socket.recv_pyobj()

        socket.bind(endpoint := f"ipc://{directory}/zmq")
        ours = each_us(client.channel("c").request, _serve_channel, worker.endpoint)
        return ours, each_us(ask_socket, _serve_socket, endpoint)
