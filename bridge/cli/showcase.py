"""What `bridge demo` does."""

import hashlib
import multiprocessing
import os
import signal
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import pyarrow as pa

import bridge
from bridge.cli.terminal import event_line, print_table
from bridge.common.display import describe, short_time
from bridge.common.endpoint import Endpoint
from bridge.common.sizes import short_size

_SHAPE = (16, 1024, 1024)  # 64 MiB of float32
_ROWS = 2_000_000
_ROUNDS = 9
_PICKLE_ROUNDS = 3


def run(endpoint: str | None) -> None:
    with ExitStack() as stack:
        if endpoint is None:
            worker = stack.enter_context(bridge.serve(Endpoint.private().url, capacity="512MiB"))
            endpoint = worker.endpoint
            print(f"Started a worker: pid {worker.pid}")
        client = stack.enter_context(bridge.connect(endpoint))
        pipe, far_end = multiprocessing.Pipe()
        consumer = multiprocessing.get_context("spawn").Process(
            target=_consume, args=(endpoint, far_end), daemon=True
        )
        consumer.start()
        far_end.close()
        stack.callback(consumer.join)
        stack.enter_context(pipe)
        print(f"Producer: pid {os.getpid()}. Consumer: pid {consumer.pid}.\n", flush=True)
        try:
            _show(client, pipe)
        except (EOFError, ConnectionError):
            raise bridge.BridgeError("the demo's consumer process died") from None


def _show(client: bridge.Client, pipe: Connection) -> None:
    random = np.random.default_rng(0)
    tensor = random.random(_SHAPE, np.float32)
    table = pa.table({"id": np.arange(_ROWS), "x": random.random(_ROWS), "y": random.random(_ROWS)})
    in_arena = client.empty(_SHAPE, "float32")
    in_arena[:] = tensor
    cases: list[tuple[str, Any, Callable[[Any], bridge.Ref]]] = [
        ("tensor from client.empty", in_arena, client.to_dlpack),
        ("ordinary tensor", tensor, client.to_dlpack),
        ("Arrow table", table, client.to_arrow),
    ]

    def hand_over(message: Any, verify: bool = False) -> Any:
        pipe.send((message, verify))
        return pipe.recv()

    with bridge.subscribe(client.endpoint) as events:
        refs = []
        for label, data, export in cases:
            refs.append(ref := export(data))
            if hand_over(ref, verify=True) != _digest(data):
                raise bridge.BridgeError(f"the {label} arrived with other contents")
            data = describe(ref.kind, ref.dtype, ref.shape, ref.device)
            print(f"Verified in the consumer: {label}, {data}")
        print("\nTelemetry of these first hand-offs:")
        pending = {ref.ref for ref in refs}
        while pending:
            event = events.receive(timeout_s=30)
            if event.metadata["ref"] in pending:
                print(" ", event_line(event))
            if event.name.endswith(".close"):
                pending.discard(event.metadata["ref"])

    rows = []
    for (label, data, export), ref in zip(cases, refs, strict=True):
        ours = _median_s(hand_over, export, data, _ROUNDS)
        pickled = _median_s(hand_over, lambda same: same, data, _PICKLE_ROUNDS)
        times = (short_time(ours), short_time(pickled), f"{pickled / ours:.0f}x")
        rows.append((label, short_size(ref.bytes), ref.route, *times))
    print("\nMedian time to export, send, import and read every page:")
    print_table(("DATA", "SIZE", "ROUTE", "BRIDGE", "PICKLE", "SPEED-UP"), rows)


def _median_s(
    hand_over: Callable[[Any], Any], prepare: Callable[[Any], Any], data: Any, rounds: int
) -> float:
    times = []
    for _ in range(rounds):
        started = time.perf_counter()
        hand_over(prepare(data))
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def _consume(endpoint: str, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends when the producer closes the pipe
    with suppress(EOFError, OSError), bridge.connect(endpoint) as client:
        while True:
            pipe.send(_read(client, *pipe.recv()))


def _read(client: bridge.Client, data: Any, verify: bool) -> str | int:
    if isinstance(data, bridge.Ref) and data.kind == "arrow":
        data = client.from_arrow(data, take=True)
    elif isinstance(data, bridge.Ref):
        data = client.from_dlpack(data, take=True).numpy()
    return _digest(data) if verify else sum(int(part[::4096].sum()) for part in _parts(data))


def _parts(data: Any) -> list[Any]:
    is_table = isinstance(data, pa.Table)
    arrays = (
        [c.to_numpy() for column in data.columns for c in column.chunks] if is_table else [data]
    )
    return [array.reshape(-1).view(np.uint8) for array in arrays]


def _digest(data: Any) -> str:
    digest = hashlib.sha256(repr(data.shape).encode())
    for part in _parts(data):
        digest.update(part)
    return digest.hexdigest()
