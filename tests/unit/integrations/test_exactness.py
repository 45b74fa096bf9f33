"""A drop-in gives what the stock path gives, whatever the value and its size."""

import multiprocessing.queues
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from torch.utils import data

from bridge.integrations import multiprocessing as bmp
from bridge.integrations.torch import DataLoader
from tests.support.observe import address, in_arena

SHARED_FIXTURES = {"suppress_health_check": list(HealthCheck)}


@pytest.fixture
def both_ways(module_worker):
    """What a queue would deliver: with the switch on for every size, and with it off."""
    bmp.enable(module_worker.endpoint, least_bytes=1)
    picklers = multiprocessing.queues._ForkingPickler, ForkingPickler
    yield lambda value, protocol: [pickle.loads(p.dumps(value, protocol)) for p in picklers]
    bmp.disable()


@st.composite
def arrays(draw):
    dtype = draw(hnp.scalar_dtypes() | hnp.unicode_string_dtypes(min_len=1) | hnp.array_dtypes())
    x = draw(hnp.arrays(dtype, hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3)))
    if x.ndim and draw(st.booleans()):
        x = x[tuple(slice(None, None, draw(st.sampled_from([1, 2, -1]))) for _ in x.shape)]
    x = x.transpose(draw(st.permutations(range(x.ndim))))
    if draw(st.integers(0, 5)) == 0:
        return np.broadcast_to(x, (2, *x.shape))
    x.flags.writeable = draw(st.booleans())
    return x


def about(x):
    values = [about(x[name]) for name in x.dtype.names] if x.dtype.names else x.tobytes()
    return type(x), x.dtype, x.dtype.str, x.shape, x.strides, x.flags.writeable, values


@settings(max_examples=300, **SHARED_FIXTURES)
@given(arrays(), st.sampled_from([None, 4, 5]))
def test_an_array(both_ways, x, protocol):
    ours, theirs = both_ways(x, protocol)
    assert about(ours) == about(theirs)


@pytest.mark.parametrize("protocol", [4, 5])
def test_common_arrays_do_take_the_bridge(both_ways, protocol):
    x = np.ones((4, 5, 6))
    for view in (x, x.T, x.transpose(2, 0, 1), x[::2], x.view("M8[s]")):
        assert in_arena(address(both_ways(view, protocol)[0]))


COLUMNS = [
    pa.array([1, None, 3] * 4),
    pa.array(["a", "bb", None] * 4),
    pa.array(["a", "b", "a"] * 4).dictionary_encode(),
    pa.array([[1.5], None, []] * 4),
    pa.Table.from_pandas(pd.DataFrame({"bin": pd.cut(np.arange(12), 3)}))["bin"].chunk(0),
]


@settings(max_examples=100, **SHARED_FIXTURES)
@given(
    st.lists(st.sampled_from(COLUMNS), min_size=1, max_size=3),
    st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12)), min_size=1, max_size=3),
    st.sampled_from([4, 5]),
)
def test_a_table(both_ways, columns, slices, protocol):
    whole = pa.table(columns, list("abc")[: len(columns)], metadata={"k": "v"})
    table = pa.concat_tables(whole.slice(*part) for part in slices)

    def chunks(found):
        return [
            (len(c), c.offset, [b and (b.size, b.is_mutable) for b in c.buffers()])
            for column in found.columns
            for c in column.chunks
        ]

    ours, theirs = both_ways(table, protocol)
    assert ours.equals(theirs, check_metadata=True) and chunks(ours) == chunks(theirs)


@st.composite
def tensors(draw):
    """A way to make one, since the stock loader moves what it sends into shared memory."""
    dtype = draw(st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool]))
    shape = draw(st.lists(st.sampled_from([0, 1, 3, 40]), max_size=3))
    steps = tuple(slice(draw(st.integers(0, 1)), None, draw(st.integers(1, 3))) for _ in shape)
    order, expands = draw(st.permutations(range(len(shape)))), draw(st.booleans())

    def make():
        x = torch.arange(int(np.prod(shape))).remainder(7).to(dtype).reshape(shape)
        x = x[steps].permute(order)
        return x.expand(2, *x.shape) if expands else x

    return make


class Made(data.Dataset):
    def __init__(self, makers):
        self.makers = makers

    def __len__(self):
        return len(self.makers)

    def __getitem__(self, index):
        x = self.makers[index]()
        return x, x[...], x.float().clone().numpy().T


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("batch_size", [None, 1])
@settings(max_examples=4, **SHARED_FIXTURES)
@given(makers=st.lists(tensors(), min_size=50, max_size=50))
def test_a_loaders_batches(module_worker, batch_size, makers):
    def seen(kind, **more):
        options = {"num_workers": 1, "multiprocessing_context": "fork", **more}
        return [
            [(type(x), x.dtype, x.shape, x.stride(), x.tolist()) for x in batch]
            + [batch[0].data_ptr() == batch[1].data_ptr() or not batch[0].numel()]
            for batch in kind(Made(makers), batch_size, **options)
        ]

    assert seen(DataLoader, endpoint=module_worker.endpoint) == seen(data.DataLoader)
