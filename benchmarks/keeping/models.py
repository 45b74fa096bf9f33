"""Server processes that start together on one pretrained model."""

import gc
import multiprocessing
import time
from typing import Any, NamedTuple

import psutil

import bridge
from benchmarks.keeping import pretrained
from benchmarks.keeping.pretrained import CAST
from benchmarks.tables import markdown


class _Way(NamedTuple):
    is_shared: bool
    has_tokenizer: bool
    dtype: str


_WAYS = {
    "`memoize`, a cast model": _Way(True, False, CAST),
    "`memoize`, a cast model and its tokenizer": _Way(True, True, CAST),
    "`from_pretrained`, a cast model": _Way(False, False, CAST),
    "`from_pretrained`, a cast model and its tokenizer": _Way(False, True, CAST),
    "`from_pretrained`, with no cast": _Way(False, False, "auto"),
}


def _serve(name: str, way: _Way, endpoint: str, steps: Any, size: Any) -> None:
    pretrained.warm_up(name)
    load = pretrained.load_both if way.has_tokenizer else pretrained.load_model
    if way.is_shared:
        load = bridge.memoize(client=bridge.connect(endpoint))(load)
    gc.collect()
    steps.wait()  # the memory is measured
    steps.wait()
    loaded = load(name, way.dtype)
    size.value = pretrained.read(loaded[0] if way.has_tokenizer else loaded)
    steps.wait()  # and the time
    gc.collect()
    steps.wait()  # and the memory again
    steps.wait()


def _memory() -> int:
    family = psutil.Process().children(recursive=True)
    return sum(process.memory_full_info().pss for process in family)


def _start(name: str, count: int, way: _Way) -> tuple[int, int, float]:
    """The size of the weights, the memory that all the processes gained, and the seconds."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["bridge.client.client", "transformers.modeling_utils"])
    steps = context.Barrier(count + 1, timeout=600)
    size = context.Value("q")
    with bridge.serve(capacity="2GiB") as worker:
        arguments = name, way, worker.endpoint, steps, size
        servers = [
            context.Process(target=_serve, args=arguments, daemon=True) for _ in range(count)
        ]
        for server in servers:
            server.start()
        steps.wait()
        before = _memory()
        started = time.perf_counter()
        steps.wait()
        steps.wait()
        seconds = time.perf_counter() - started
        steps.wait()
        gained = _memory() - before
        steps.wait()
        for server in servers:
            server.join()
    return size.value, gained, seconds


def table(scale: float) -> str:
    name = pretrained.fetch(scale)
    rows = []
    for label, way in _WAYS.items():
        size, gained, seconds = _start(name, 2 if scale < 1 else 8, way)
        sizes = f"{size >> 20} MiB", f"{gained >> 20:,} MiB"
        rows.append([label, *sizes, f"{gained / size:.2f}", f"{seconds:.1f} s"])
    return markdown(
        ["Each process calls", "Weights", "Memory", "Copies", "Until all are ready"], rows
    )
