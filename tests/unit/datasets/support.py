"""Datasets that know nothing of Bridge, and ways to look at them from a loader's worker."""

import numpy as np
import pyarrow as pa
import torch
from torch.utils import data

from tests.support.observe import address, in_arena


class Holder(data.Dataset):
    """Its item is what the expression `index` gives in the process that fetches it."""

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __getitem__(self, index):
        *statements, last = index.split("; ")
        names = {"self": self, "np": np, "torch": torch, "is_shared": is_shared}
        exec("\n".join(statements), names)
        return eval(last, names)


def as_it_is(sample):
    return sample


def loader_of(kind, dataset, expressions, start_method, **options):
    options = {"num_workers": 1, "collate_fn": as_it_is, **options}
    return kind(dataset, None, sampler=expressions, multiprocessing_context=start_method, **options)


def in_worker(dataset, start_method, *expressions):
    """Under PyTorch's own loader."""
    samples = iter(loader_of(data.DataLoader, dataset, expressions, start_method))
    try:
        return list(samples)
    finally:
        list(samples)  # which ends the worker at once after an error


def is_shared(x):
    if isinstance(x, pa.ChunkedArray):
        return in_arena(x.chunk(0).buffers()[-1].address)
    return in_arena(x.data_ptr() if isinstance(x, torch.Tensor) else address(x))


def annotations(count=4000):
    return [
        {"id": n, "image": n // 4, "box": [n, 0.5, 2.0, 3.0], "name": f"thing {n}"}
        for n in range(count)
    ]


def dataset_bytes(client):
    return client.cache("bridge/datasets").stats().used_bytes
