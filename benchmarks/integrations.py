"""A DataLoader and a process pool, each with Bridge and without."""

import io
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

import bridge
from benchmarks.measure import repeat, warm
from benchmarks.systems import LARGEST, Array, touch
from bridge.integrations import multiprocessing as bridged

LOADS = {
    "sum": "Load a batch of images and sum it",
    "multiply": "Load a batch and multiply it in place",
    "decode": "Load a batch by decoding JPEGs",
}
_BATCH, _SAMPLE = 64, (3, 224, 224)


class _Images:
    def __init__(self, decodes: bool) -> None:
        import torch
        from PIL import Image

        self._tensors = torch.rand(4 * _BATCH, *_SAMPLE)
        self._jpeg = io.BytesIO() if decodes else None
        if self._jpeg:
            noise = np.random.default_rng(0).integers(0, 255, (47, 63, 3), np.uint8)
            Image.fromarray(noise).resize((500, 375)).save(self._jpeg, "JPEG", quality=90)

    def __len__(self) -> int:
        return 1 << 20

    def __getitem__(self, index: int) -> Any:
        if self._jpeg is None:
            return self._tensors[index % len(self._tensors)]
        import torch
        from PIL import Image

        image = Image.open(io.BytesIO(self._jpeg.getvalue())).resize(_SAMPLE[1:])
        return torch.from_numpy(np.array(image)).permute(2, 0, 1).float().div_(255)


def loader(case: str, budget_s: float) -> list[float]:
    """Batches a second, once warm, from Bridge's loader, the stock one and SPDL's if it is there.

    Each has two workers. SPDL's are threads, as is usual for it.
    """
    import torch

    from bridge.integrations.torch import DataLoader

    def rate(source: Any) -> float:
        batches = iter(source)

        def step() -> None:
            next(batches).mul_(2) if case == "multiply" else next(batches).sum()

        def timed(seconds: float, least: float) -> float:
            """In pairs, since the two workers' batches come together."""
            count, started = 0, time.perf_counter()
            while count < least or time.perf_counter() - started < seconds:
                step()
                step()
                count += 2
            return count / (time.perf_counter() - started)

        timed(budget_s / 2, 10 * budget_s)  # until every block that it needs has its pages
        return timed(2 * budget_s, 20 * budget_s)

    dataset = _Images(case == "decode")
    with bridge.serve(capacity="2GiB") as worker:
        rates = [
            rate(DataLoader(dataset, _BATCH, num_workers=2, endpoint=worker.endpoint)),
            rate(torch.utils.data.DataLoader(dataset, _BATCH, num_workers=2)),
        ]
    if find_spec("spdl"):

        def load(first: int) -> Any:
            return torch.stack([dataset[index] for index in range(first, first + _BATCH)])

        threaded = import_module("spdl.dataloader").DataLoader
        starts = range(0, len(dataset), _BATCH)
        rates.append(rate(threaded(starts, preprocessor=load, num_threads=2, output_order="input")))
    return rates


def _read_and_return(x: Array) -> Array:
    touch(x)
    return x


def executor(budget_s: float) -> list[float]:
    """Microseconds to have another process read an array and return it: by Bridge, by pickle."""
    array = np.ones(LARGEST, np.uint8)

    def measure() -> float:
        with ProcessPoolExecutor(1) as pool:
            return warm(
                repeat(lambda: touch(pool.submit(_read_and_return, array).result()), budget_s)
            )

    with bridge.serve(capacity="1GiB") as worker:
        bridged.enable(worker.endpoint)
        try:
            ours = measure()
        finally:
            bridged.disable()
    return [ours, measure()]
