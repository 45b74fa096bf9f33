"""The private memory that a new process gains by loading something."""

import gc
import multiprocessing
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bridge._native import trim_heap


def _anonymous_mib() -> float:
    gc.collect()
    trim_heap()
    (kib,) = re.findall(r"Anonymous: +(\d+)", Path("/proc/self/smaps_rollup").read_text())
    return int(kib) / 1024


def _gain(prepare: Callable[..., Callable[[], Any]], arguments: tuple[Any, ...]) -> float:
    load = prepare(*arguments)
    before = _anonymous_mib()
    loaded = load()
    after = _anonymous_mib()
    del loaded
    return max(after - before, 0)


def gain_mib(prepare: Callable[..., Callable[[], Any]], *arguments: Any) -> str:
    """`prepare(*arguments)` imports and connects, and gives the function that loads."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return f"{pool.apply(_gain, (prepare, arguments)):,.1f} MiB"
