"""Prints the table of docs/performance.md about a training job and its dataset."""

import multiprocessing
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.tables import markdown, run
from benchmarks.training import dataset
from benchmarks.training.launching import SMALL_SHM, JobFailed, Result, can_shrink_shm, launch

_ANNOTATIONS = 1_000_000
_BARE_ANNOTATIONS = 16
_ROUNDS = 3
_LOADERS = {"PyTorch's loader": False, "Bridge": True}


def _with_a_small_shm(folder: Path, start_method: str, uses_bridge: bool) -> str:
    if not can_shrink_shm():
        return "not run"
    try:
        launch(folder, start_method, uses_bridge, SMALL_SHM)
    except JobFailed as error:
        if not any(sign in str(error) for sign in ("shared memory", "No space left", "Bus error")):
            raise
        return "fails"
    return "finishes"


def _median(results: list[Result], field: str) -> float:
    return float(statistics.median(getattr(result, field) for result in results))


def _rows(root: Path, start_method: str, copy_mib: float, rounds: int) -> list[list[object]]:
    bare_mib = launch(root / "bare", start_method, uses_bridge=False).memory_mib
    whole: dict[str, list[Result]] = {label: [] for label in _LOADERS}
    tenth: dict[str, list[Result]] = {label: [] for label in _LOADERS}
    for _ in range(rounds):
        for label, uses_bridge in _LOADERS.items():
            whole[label].append(launch(root / "whole", start_method, uses_bridge))
            tenth[label].append(launch(root / "tenth", start_method, uses_bridge))
    if len({tuple(result.losses) for results in whole.values() for result in results}) != 1:
        raise RuntimeError("the losses differ between the runs")

    rows: list[list[object]] = []
    for label, uses_bridge in _LOADERS.items():
        data_mib = _median(whole[label], "memory_mib") - bare_mib
        first_batch_s = _median(whole[label], "first_batch_s")
        growth = first_batch_s / _median(tenth[label], "first_batch_s")
        rows.append(
            [
                f"{label}, `{start_method}`",
                data_mib,
                f"{data_mib / copy_mib:.2f}",
                f"{_median(whole[label], 'loading_s'):.1f}",
                f"{first_batch_s:.2f}",
                f"{growth:.2f}",
                _median(whole[label], "samples_per_s"),
                _with_a_small_shm(root / "whole", start_method, uses_bridge),
            ]
        )
    return rows


def _table(scale: float) -> str:
    annotations = int(_ANNOTATIONS * scale)
    sizes = {"bare": _BARE_ANNOTATIONS, "tenth": annotations // 10, "whole": annotations}
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        for folder, count in sizes.items():
            dataset.write(root / folder, count)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            copy_mib = fresh.submit(dataset.loaded_mib, root / "whole").result()
        rounds = _ROUNDS if scale >= 1 else 1
        rows: list[list[object]] = [["One process's dataset", copy_mib, "1.00", *[""] * 5]]
        for start_method in ("fork", "forkserver"):
            rows += _rows(root, start_method, copy_mib, rounds)
    headings = ["Way", "MiB of data", "Copies", "Seconds to load", "Seconds to the first batch"]
    headings += ["Over a tenth's", "Samples a second", "With 64 MB of `/dev/shm`"]
    return markdown(headings, rows)


if __name__ == "__main__":
    run("python -m benchmarks.training", __doc__, {"training": _table})
