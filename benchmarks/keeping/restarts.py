"""A new process gets a cast model that an earlier one has loaded."""

import gc
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import bridge
from benchmarks.keeping import pretrained
from benchmarks.keeping.pretrained import CAST, load_model
from benchmarks.tables import markdown

Way = Callable[[str, str], Any]  # takes the model's name and a folder

_TURNS = 5
# Its server replaces these functions as it starts, and PyTorch's CPU build lacks them.
_OVERMIND_SERVER = """
import logging, torch._C
for name in ("_cuda_init", "_cuda_getDeviceCount", "_cuda_getArchFlags"):
    vars(torch._C).setdefault(name, None)
from overmind import common, server
from overmind.utils import log
common.IN_OVERMIND_SERVER = True
log.init(logging.INFO, None)
server.main()
"""


def _memoize(name: str, _folder: str) -> Any:
    return bridge.memoize(load_model)(name, CAST)


def _load_in_overmind(name: str, dtype: str) -> Any:
    """Its pickler calls a check that PyTorch has since removed."""
    reductions = import_module("torch.multiprocessing.reductions")
    vars(reductions).setdefault("check_serializing_named_tensor", lambda tensor: None)
    return load_model(name, dtype)


def _overmind(name: str, _folder: str) -> Any:
    return import_module("overmind.api").load(_load_in_overmind, name, CAST)


def _joblib(name: str, folder: str) -> Any:
    memory = import_module("joblib").Memory(f"{folder}/joblib", mmap_mode="r", verbose=0)
    return memory.cache(load_model)(name, CAST)


def _mapped_file(name: str, folder: str) -> Any:
    torch = import_module("torch")
    path = f"{folder}/model.pt"
    if not os.path.exists(path):
        torch.save(load_model(name, CAST), path)
    return torch.load(path, mmap=True, weights_only=False)


def _plain(name: str, _folder: str) -> Any:
    return load_model(name, CAST)


_WAYS: dict[str, tuple[Way, str]] = {  # each with the module that it needs
    "`bridge.memoize`": (_memoize, "bridge.memoizing.decorator"),
    "Overmind": (_overmind, "overmind.api"),
    "`joblib.Memory` with `mmap_mode`": (_joblib, "joblib"),
    "A mapped file, from `torch.load`": (_mapped_file, "torch"),
    "`from_pretrained`": (_plain, "transformers"),
}


def _start_overmind(stack: ExitStack) -> None:
    command = [sys.executable, "-c", _OVERMIND_SERVER]
    output: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    environ = os.environ | {"PYTHONPATH": os.getcwd(), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    server = stack.enter_context(subprocess.Popen(command, env=environ, text=True, **output))
    stack.callback(server.terminate)
    if not any("server started" in line for line in server.stdout or ()):
        raise RuntimeError("Overmind's server did not start: is one running already?")


def _time(label: str, name: str, folder: str, endpoint: str) -> tuple[float, float, float]:
    """The seconds that the import takes, then the call, and then reading every weight."""
    way, module = _WAYS[label]
    os.environ["BRIDGE_ENDPOINT"] = endpoint
    pretrained.warm_up(name)
    gc.collect()
    started = time.perf_counter()
    import_module(module)
    imported = time.perf_counter()
    model = way(name, folder)
    called = time.perf_counter()
    pretrained.read(model)
    return imported - started, called - imported, time.perf_counter() - called


def table(scale: float) -> str:
    name = pretrained.fetch(scale)
    labels = list(_WAYS)
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, ExitStack() as stack:
        worker = stack.enter_context(bridge.serve(capacity="2GiB"))
        if find_spec("overmind"):
            _start_overmind(stack)
        else:
            print("Leaving Overmind out: overmind-cache is not installed", file=sys.stderr)
            labels.remove("Overmind")
        pool = stack.enter_context(ProcessPoolExecutor(1, context, max_tasks_per_child=1))
        times: dict[str, list[tuple[float, ...]]] = {label: [] for label in labels}
        for _ in range(1 + max(int(_TURNS * scale), 1)):  # the first turn stores the model
            for label in labels:
                timing = pool.submit(_time, label, name, folder, worker.endpoint)
                times[label].append(timing.result())
    medians = {
        label: [statistics.median(column) for column in zip(*own[1:], strict=True)]
        for label, own in times.items()
    }
    bridges_s = medians["`bridge.memoize`"][1]
    rows = []
    for label, own in medians.items():
        importing, call, reading = (f"{1e3 * seconds:,.0f} ms" for seconds in own)
        rows.append([label, call, f"{own[1] / bridges_s:.1f}", importing, reading])
    return markdown(["Way", "The call", "Times Bridge's", "Its import", "Reading it all"], rows)
