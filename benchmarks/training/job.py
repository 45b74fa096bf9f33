"""One rank. The first prints a line when the memory is to be measured, and then its results."""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.training.dataset import CATEGORIES, SHAPE, Detection

_EPOCHS = 2
_WORKERS = 2
_BATCH_SIZE = 512


def _pause_for_measuring() -> float:
    """Gives the seconds that it took."""
    started = time.perf_counter()
    torch.distributed.barrier()
    if torch.distributed.get_rank() == 0:
        print("measure", flush=True)
        sys.stdin.readline()
    torch.distributed.barrier()
    return time.perf_counter() - started


def _train(loader: Any) -> dict[str, Any]:
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(SHAPE[2], CATEGORIES))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    losses = []
    first_batch_s = []
    training_s = 0.0
    for epoch in range(_EPOCHS):
        loader.sampler.set_epoch(epoch)
        torch.distributed.barrier()
        started = time.perf_counter()
        for step, (images, covered) in enumerate(loader):
            if step == 0:
                first_batch_s.append(time.perf_counter() - started)
            loss = torch.nn.functional.mse_loss(model(images.mean((1, 2))), covered)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            if (epoch, step) == (_EPOCHS - 1, len(loader) - 1):
                training_s -= _pause_for_measuring()
        training_s += time.perf_counter() - started
    return {
        "losses": losses,
        "first_batch_s": sum(first_batch_s) / _EPOCHS,
        "samples_per_s": _EPOCHS * len(loader.dataset) / training_s,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("start_method")
    parser.add_argument("--bridge", action="store_true")
    options = parser.parse_args()
    torch.distributed.init_process_group("gloo")

    started = time.perf_counter()
    dataset = Detection(options.folder)
    loader_class = torch.utils.data.DataLoader
    if options.bridge:
        from bridge.integrations.torch import DataLoader, share_dataset

        dataset = share_dataset(dataset)
        loader_class = DataLoader
    loading_s = time.perf_counter() - started

    loader = loader_class(
        dataset,
        _BATCH_SIZE,
        sampler=torch.utils.data.DistributedSampler(dataset),
        num_workers=_WORKERS,
        multiprocessing_context=options.start_method,
    )
    results = _train(loader) | {"loading_s": loading_s}
    if torch.distributed.get_rank() == 0:
        print(json.dumps(results), flush=True)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
