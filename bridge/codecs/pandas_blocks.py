"""A pandas frame as its blocks: arrays that each hold one or more columns of one dtype."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from bridge.tensors.sources import Array

__all__ = ["Blocks", "blocks_of", "from_blocks"]

Blocks = list[tuple[Any, Array]]  # each with the positions of its columns

try:
    from pandas.api.internals import create_dataframe_from_blocks as from_blocks
except ImportError:  # before pandas 3

    def from_blocks(blocks: Blocks, index: Any, columns: Any) -> Any:
        internals = pd.core.internals
        shaped = internals.blocks.ensure_block_shape
        made = [internals.api.make_block(shaped(x, 2), places, ndim=2) for x, places in blocks]
        manager = internals.managers.BlockManager(made, [columns, index])
        return pd.DataFrame._from_mgr(manager, manager.axes)


def blocks_of(frame: Any) -> Iterator[tuple[Any, Array]]:
    """Each array of the frame, and the positions of its columns. No public call gives these."""
    for block in frame._mgr.blocks:
        values, places = block.values, block.mgr_locs.as_array
        if type(values) is np.ndarray:
            is_dense = values.shape[1] < 2 or values.strides[1] == values.itemsize
            yield values if is_dense else np.ascontiguousarray(values), places
        elif values.ndim == 2:
            rows = values if values._ndarray.flags.c_contiguous else values.copy()
            yield from ((rows[n], places[n : n + 1]) for n in range(len(places)))
        else:
            yield values, places
