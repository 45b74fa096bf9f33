"""GPU hand-offs beside `torch.multiprocessing` and a round trip through the host.

The producer stamps a tensor on its stream and tells a consumer over a pipe. The consumer opens it
on the GPU, reads the stamp back, lets go and acknowledges. It uses PyTorch if that has a GPU, and
otherwise CuPy, which leaves `torch.multiprocessing` out. It also times a new process as it attaches
to a model's weights, and the recorder's marks.
"""

import argparse
import multiprocessing
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import bridge
from benchmarks.tables import markdown

SIZES = {"4 KiB": 4 << 10, "1 MiB": 1 << 20, "64 MiB": 64 << 20}
SHARED, STAGED, MARKED = "Bridge, shared", "Bridge, staged", "Bridge, shared, with marks"
TORCH, HOST = "torch.multiprocessing", "Host round trip"
TARGET, ATTACH_TARGET_MS, MARK_TARGET_US = 5.0, 50.0, 10.0
_MODEL_TENSORS = 256
_MARKS = 200  # at a time, which a stream's queue has room for
_LEAST_ROUNDS = 15


class Torch:
    def __init__(self) -> None:
        import torch
        import torch.multiprocessing  # teaches `Connection.send` about tensors

        self.torch = torch
        self.description = f"PyTorch {torch.__version__} on {torch.cuda.get_device_name(0)}"

    def new(self, size: int) -> Any:
        return self.torch.empty(size, dtype=self.torch.uint8, device="cuda:0")

    def open(self, x: Any) -> Any:
        return self.torch.from_dlpack(x)

    def stamp(self, x: Any, value: int) -> None:
        x[:1].fill_(value)

    def new_stream(self) -> Any:
        return self.torch.cuda.Stream()

    def to_host(self, x: Any, out: Any) -> None:
        self.torch.from_numpy(out).copy_(x)

    def from_host(self, view: bridge.View) -> Any:
        return self.torch.from_numpy(view.numpy()).cuda()


class Cupy:
    def __init__(self) -> None:
        import cupy

        self.cupy = cupy
        self.description = f"CuPy {cupy.__version__}"

    def new(self, size: int) -> Any:
        return self.cupy.empty(size, "uint8")

    def open(self, x: Any) -> Any:
        return x if isinstance(x, self.cupy.ndarray) else x.cupy()

    def stamp(self, x: Any, value: int) -> None:
        x.data.memset_async(value, 1)

    def new_stream(self) -> Any:
        return self.cupy.cuda.Stream(non_blocking=True)

    def to_host(self, x: Any, out: Any) -> None:
        x.get(out=out)

    def from_host(self, view: bridge.View) -> Any:
        return self.cupy.asarray(view.numpy())


def _framework() -> Torch | Cupy:
    with suppress(ImportError):
        import torch

        if torch.cuda.is_available():
            return Torch()
    try:
        bridge.recorder.record_event_on_stream(0, "probe", "")
        return Cupy()
    except (ImportError, bridge.BridgeError) as error:
        raise SystemExit(f"This needs a GPU, and PyTorch or CuPy built for it: {error}") from None


def _consume(endpoint: str, pipe: Connection) -> None:
    arrays, client = _framework(), bridge.connect(endpoint)
    while True:
        x = pipe.recv()
        if isinstance(x, bytes):
            view = client.from_dlpack(bridge.Ref.unpack(x), take=True)
            x = arrays.from_host(view) if view.device == "cpu" else arrays.open(view)
            del view
        (stamp,) = x[:1].tolist()
        del x
        pipe.send_bytes(bytes([stamp]))


def _senders(arrays: Torch | Cupy, client: bridge.Client) -> dict[str, Callable[[int, int], Any]]:
    """Each makes a new tensor of that size with that stamp, and gives what goes down the pipe."""

    def ordinary(size: int, stamp: int) -> Any:
        arrays.stamp(x := arrays.new(size), stamp)
        return x

    def shared(size: int, stamp: int) -> bytes:
        arrays.stamp(x := arrays.open(client.empty(size, "uint8", device="cuda:0")), stamp)
        return _packed(client.to_dlpack(x), "shared")

    def staged(size: int, stamp: int) -> bytes:
        return _packed(client.to_dlpack(ordinary(size, stamp)), "staged")

    def by_host(size: int, stamp: int) -> bytes:
        arrays.to_host(ordinary(size, stamp), out := client.empty(size, "uint8"))
        return _packed(client.to_dlpack(out), "shared")

    peers = {TORCH: ordinary} if isinstance(arrays, Torch) else {}
    return {SHARED: shared, MARKED: shared, STAGED: staged, **peers, HOST: by_host}


def _packed(ref: bridge.Ref, route: str) -> bytes:
    if ref.route != route:
        raise RuntimeError(f"the export took the {ref.route} route, not the {route} one")
    return ref.pack()


def _median_us(
    send: Callable[[int, int], Any], size: int, pipe: Connection, seconds: float
) -> float:
    times: list[int] = []
    end = time.monotonic() + seconds
    while len(times) < _LEAST_ROUNDS or time.monotonic() < end:
        stamp = 1 + len(times) % 250
        started = time.perf_counter_ns()
        pipe.send(message := send(size, stamp))
        (seen,) = pipe.recv_bytes()
        del message
        times.append(time.perf_counter_ns() - started)
        if seen != stamp:
            raise RuntimeError(f"the consumer read {seen} where the producer wrote {stamp}")
    return statistics.median(times[len(times) // 3 :]) / 1000  # the first third warms up


def _attach_ms(endpoint: str) -> float:
    """In a process that has a GPU context already, as one that is about to run a model has."""
    arrays = _framework()
    arrays.new(1).tolist()
    with bridge.connect(endpoint) as client:
        started = time.perf_counter()
        weights = client.get("model")
        took_ms = (time.perf_counter() - started) * 1000
        if [x[:1].tolist() for x in weights.values()] != [[n] for n in range(_MODEL_TENSORS)]:
            raise RuntimeError("the model's weights are not those that were put")
    return took_ms


def _model_ms(arrays: Torch | Cupy, size_bytes: int, rounds: int) -> float:
    weights = {f"w{n}": arrays.new(size_bytes // _MODEL_TENSORS) for n in range(_MODEL_TENSORS)}
    for n, x in enumerate(weights.values()):
        arrays.stamp(x, n)
    spawn = multiprocessing.get_context("spawn")
    with (
        bridge.serve(device_capacity=size_bytes + (1 << 30), allow_fallback=False) as worker,
        bridge.connect(worker.endpoint) as client,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh,
    ):
        client.put(weights, name="model")
        return statistics.median(fresh.map(_attach_ms, [worker.endpoint] * rounds))


def _mark_us(arrays: Torch | Cupy, rounds: int) -> float:
    stream, times = arrays.new_stream(), []
    for _ in range(10 * rounds):
        started = time.perf_counter_ns()
        for _ in range(_MARKS):
            bridge.recorder.record_event_on_stream(stream, "copy.start", "request-17")
        times.append((time.perf_counter_ns() - started) / _MARKS / 1000)
        stream.synchronize()
        if len(bridge.recorder.drain_recorded_events()) < _MARKS:
            raise RuntimeError("the recorder dropped marks")
    return statistics.median(times)


def _print_against(what: str, took: float, target: float, unit: str) -> None:
    verdict = "met" if took < target else "missed"
    print(f"{what} takes {took:.1f} {unit}: the target of {target:g} {unit} is {verdict}.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="times that each system is run")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each case in each round")
    parser.add_argument("--quick", action="store_true", help="only check that it all runs")
    options = parser.parse_args()
    if options.quick:
        options.rounds, options.seconds = 1, 0.01

    arrays, spawn = _framework(), multiprocessing.get_context("spawn")
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with (
        bridge.serve(capacity="1GiB", device_capacity="2GiB", allow_fallback=False) as worker,
        bridge.connect(worker.endpoint) as client,
    ):
        pipe, far_end = spawn.Pipe()
        consumer = spawn.Process(target=_consume, args=(worker.endpoint, far_end), daemon=True)
        consumer.start()
        far_end.close()
        for _ in range(options.rounds):
            for name, send in _senders(arrays, client).items():
                listener = (
                    bridge.subscribe(worker.endpoint, with_marks=True) if name == MARKED else None
                )
                for label, size in SIZES.items():
                    samples[name][label].append(_median_us(send, size, pipe, options.seconds))
                if listener:
                    listener.close()
        consumer.terminate()
        consumer.join()

    times = {name: [statistics.median(v) for v in row.values()] for name, row in samples.items()}
    print(f"Median microseconds for one hand-off, with {arrays.description}:\n")
    print(markdown(["System", *SIZES], [[name, *row] for name, row in times.items()]))
    print(f"64 MiB shared is {times[HOST][-1] / times[SHARED][-1]:.1f}x as fast as by the host.")
    if TORCH in times:
        ratio = times[TORCH][-1] / times[SHARED][-1]
        verdict = "met" if ratio >= TARGET else "missed"
        print(f"It is {ratio:.1f}x as fast as {TORCH}: the target of {TARGET:g}x is {verdict}.")
    else:
        print(f"PyTorch has no GPU here, so the target against {TORCH} is not measured.")
    model_mib = 16 if options.quick else 2048
    attach_ms = _model_ms(arrays, model_mib << 20, options.rounds)
    _print_against(f"Attaching to a model of {model_mib:,} MiB", attach_ms, ATTACH_TARGET_MS, "ms")
    _print_against("A recorded mark", _mark_us(arrays, options.rounds), MARK_TARGET_US, "µs")


if __name__ == "__main__":
    main()
