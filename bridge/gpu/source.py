"""A caller's GPU tensor, and the stream that its values are ready on."""

import math
from collections.abc import Sequence
from typing import Any

from bridge import _native
from bridge._native import Foreign, Progress, Region, Strided
from bridge.errors import BadRequest, UnsupportedType
from bridge.frameworks import known
from bridge.gpu import caller, copies, devices, streams
from bridge.gpu.arena import Mapped
from bridge.gpu.devices import Gpu
from bridge.tensors import numpy_types, sources
from bridge.tensors.context import Context
from bridge.tensors.payload import BasePayload
from bridge.tensors.pieces import Pieces
from bridge.tensors.shapes import fit_shape, parse_shape
from bridge.wire import dtypes
from bridge.wire.descriptor import Layout, Strides, extent, row_major


class DeviceSource(BasePayload):
    """Its `stage` and `write_to` copy it to the host, and wait for that."""

    makes_marks = True

    def __init__(
        self, x: Any, stream: Any, dtype: Any, shape: Any, context: Context, progress: Progress
    ) -> None:
        self._trace, self._timeout_s = context.trace("export", progress), context.copy_timeout_s
        self._x, self._framework = x, known.of_tensor(x)
        self.gpu = _gpu_of(x)
        self.must_be_returned = self._framework.needs_capsules_back
        own = self._framework.current_stream(self.gpu.ordinal)
        self._current = current = None if own is None else streams.parse(own)
        meant = (current or 0) if stream is None else streams.check(streams.parse(stream))
        self.gpu.native.refuse_capture(meant)
        self.stream = caller.own_stream(self.gpu, meant)
        # On the framework's current stream, order needs no event.
        self._consumer = -1 if meant == current else streams.to_dlpack(self.gpu, self.stream)
        self._read()
        if dtype is not None and (wanted := numpy_types.parse(dtype)[0]) != self._dtype:
            raise BadRequest(f"dtype: the data is {self._dtype}, not {wanted}; convert it first")
        if shape is not None:
            self._reshape(parse_shape(shape))
        size_bytes = math.prod(self._shape) * self._item_bytes
        self.layout = Layout("dlpack", self._dtype, self._shape, size_bytes)

    def _read(self) -> None:
        x = self._x
        with self._framework.selected(x):
            self.owner = x if isinstance(x, Foreign) else sources.open_tensor(x, self._consumer)
        if self.owner.device_type not in devices.DL_GPUS:
            raise UnsupportedType(
                f"{type(x).__name__}'s capsule is not on the device that it named"
            )
        name, shape, steps = sources.describe(self.owner)
        if dtypes.is_narrow(name) and not self.owner.flags & _native.PADDED:
            raise UnsupportedType(f"packed {name} cannot be exported from a GPU; view it as uint8")
        self._dtype, self._shape = name, tuple(shape)
        self._item_bytes = dtypes.item_bytes(name)
        # CuPy divides a negative stride as unsigned. Wrapping to 64 bits undoes that.
        self._strides = tuple(
            (step * self._item_bytes + (1 << 63)) % (1 << 64) - (1 << 63) for step in steps
        )
        self.address = self.owner.address
        self._below, self._span = extent(shape, self._strides, self._item_bytes)
        lowest = self.address - self._below
        if self._span > math.prod(shape) * self._item_bytes or self._below:
            ends = (lowest, lowest + self._span - 1)
            if not all(0 < end < 1 << 63 and self.gpu.native.is_allocated(end) for end in ends):
                raise UnsupportedType(
                    f"the strides {steps[:8]} of {type(x).__name__}'s capsule lead outside the "
                    "GPU's memory; export a contiguous copy"
                )

    @property
    def identity(self) -> object:
        """The same for tensors that are the same memory."""
        return self.address, self._dtype, self._shape, self._strides

    @property
    def is_read_only(self) -> bool:
        return bool(self.owner.flags & _native.READ_ONLY)

    def _is_row_major(self) -> bool:
        dense = row_major(self._shape, self._item_bytes)
        axes = zip(self._shape, self._strides, dense, strict=True)
        return 0 in self._shape or all(n == 1 or stride == step for n, stride, step in axes)

    def _reshape(self, shape: tuple[int, ...]) -> None:
        shape = fit_shape(shape, math.prod(self._shape))
        if shape != self._shape:
            if not self._is_row_major():
                raise BadRequest("shape: only a contiguous GPU tensor can be reshaped as it goes")
            self._shape, self._strides = shape, row_major(shape, self._item_bytes)

    def locate(self, attachment: _native.Attachment) -> tuple[Mapped, Strides] | None:
        """Its block and strides, if it can be shared from where it lies."""
        if self._below or (self.layout.mutable and self.is_read_only):
            return None
        block = _native.locate_on_device(attachment, self.address, self._span)
        return (block, None if self._is_row_major() else self._strides) if block else None

    def runs(self) -> tuple[list[copies.Run], Strides]:
        """How to pack it. Where that takes too many runs, has its framework copy it first."""
        if planned := copies.plan(self._shape, self._strides, self._item_bytes):
            return planned
        if self._current is not None:  # which its copy runs on
            self.gpu.native.order(self._current, after=self.stream)
        with self._framework.selected(self._x):
            compact = self._framework.compact(self._x)
        if compact is None:
            raise UnsupportedType(
                f"this {type(self._x).__name__} is scattered over more than {copies.MAX_RUNS} "
                "pieces of GPU memory; export a contiguous copy"
            )
        self._x = compact
        self._read()
        return [(0, 0, self.layout.size_bytes)], None

    def stage(self, blocks: Sequence[Region]) -> None:
        (block,), (runs, self.strides) = blocks, self.runs()
        if block.is_cold:
            block.populate()
        runs = copies.moved(runs, 0, self.address)
        copies.download(
            self.gpu, self.stream, block, runs, self.owner, self._trace, self._timeout_s
        )

    def write_to(self, pieces: Pieces) -> None:
        self.stage([region := Region.allocate(self.layout.size_bytes)])
        strides = self.strides or row_major(self._shape, self._item_bytes)
        pieces.add(Strided.of_region(region, self._shape, strides, self._item_bytes))


def _gpu_of(x: Any) -> Gpu:
    if isinstance(x, Foreign):
        return devices.of_dlpack(x.device_type, x.device_id)
    return devices.of_dlpack(*map(int, x.__dlpack_device__()))
