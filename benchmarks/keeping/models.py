"""Server processes that start together on one pretrained model."""

import gc
import multiprocessing
import time
from importlib import import_module
from typing import Any

import psutil

import bridge
from benchmarks.tables import markdown

_WAYS = {
    "`get_or_put`, cast to bfloat16": (True, "bfloat16"),
    "`from_pretrained`, cast to bfloat16": (False, "bfloat16"),
    "`from_pretrained`, with no cast": (False, "float32"),
}


def _serve(name: str, endpoint: str | None, dtype: str, steps: Any, builds: Any, size: Any) -> None:
    torch, auto = import_module("torch"), import_module("transformers").AutoModel
    torch.set_num_threads(1)
    import_module("transformers").logging.disable_progress_bar()

    def build() -> Any:
        with builds.get_lock():
            builds.value += 1
        return auto.from_pretrained(name, dtype=getattr(torch, dtype))

    def read(model: Any) -> None:
        """Every weight, and with nothing left behind."""
        with torch.no_grad():
            for weight in model.parameters():
                weight.max()

    client = bridge.connect(endpoint, pickle=True) if endpoint else None
    read(auto.from_pretrained(name))  # so that the libraries' own memory is not counted
    gc.collect()
    steps.wait(), steps.wait()
    model = client.get_or_put("model", build) if client else build()
    read(model)
    size.value = sum(weight.nbytes for weight in model.parameters())
    steps.wait()
    gc.collect()
    steps.wait(), steps.wait()


def _memory() -> int:
    family = psutil.Process().children(recursive=True)
    return sum(process.memory_full_info().pss for process in family)


def _start(name: str, count: int, is_shared: bool, dtype: str) -> tuple[int, int, float, float]:
    """How many built it, the size of its weights, the copies of them, and the seconds."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["bridge.client.client", "transformers.modeling_utils"])
    steps, builds, size = context.Barrier(count + 1, timeout=600), *map(context.Value, "qq")
    with bridge.serve(capacity="2GiB") as worker:
        arguments = name, worker.endpoint if is_shared else None, dtype, steps, builds, size
        servers = [
            context.Process(target=_serve, args=arguments, daemon=True) for _ in range(count)
        ]
        for server in servers:
            server.start()
        steps.wait()
        before, started = _memory(), time.perf_counter()
        steps.wait(), steps.wait()
        seconds = time.perf_counter() - started
        steps.wait()
        copies = (_memory() - before) / size.value
        steps.wait()
        for server in servers:
            server.join()
    return builds.value, size.value, copies, seconds


def table(scale: float) -> str:
    is_small = scale < 1
    name = "sentence-transformers/all-MiniLM-L6-v2" if is_small else "openai-community/gpt2"
    import_module("huggingface_hub").hf_hub_download(name, "model.safetensors")
    rows = []
    for way, options in _WAYS.items():
        builds, size, copies, seconds = _start(name, 2 if is_small else 8, *options)
        rows.append([way, builds, f"{size >> 20} MiB", f"{copies:.2f}", f"{seconds:.1f} s"])
    return markdown(
        ["Each process calls", "Builds", "Weights", "Copies", "Until all are ready"], rows
    )
