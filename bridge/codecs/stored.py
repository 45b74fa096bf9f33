"""A handle's data, as a codec is given it to decode."""

from collections.abc import Sequence

import msgspec

from bridge._native import Progress, Region
from bridge.gpu.api import DeviceTensor
from bridge.tensors.context import Context
from bridge.tensors.tensor import Tensor
from bridge.wire.descriptor import Layout


class Stored(msgspec.Struct, eq=False):
    """Any data but a tensor. Buffers that are writable are the caller's alone."""

    layout: Layout
    details: bytes  # encoded
    buffers: Sequence[Region]
    context: Context
    progress: Progress
    ref_id: str
    on_gpus: Sequence[DeviceTensor] = ()  # a tree's buffers that come before the others


Data = Tensor | Stored
