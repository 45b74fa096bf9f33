"""An imported tensor, wherever its memory is."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import msgspec

from bridge import _native
from bridge._native import DeviceRegion, Progress, Region
from bridge.common.policy import REASONS, REQUESTED
from bridge.errors import UnsupportedType, ZeroCopyUnavailable
from bridge.telemetry.trace import Trace
from bridge.tensors.context import Context
from bridge.tensors.numpy_types import Fields
from bridge.tensors.sources import Array
from bridge.wire import dtypes
from bridge.wire.descriptor import Layout, Strides, decode_details, row_major


class NoCapsule(UnsupportedType, BufferError):
    """The DLPack protocol asks for `BufferError`."""


class Tensor(msgspec.Struct, eq=False):
    ref_id: str  # empty if it has no handle of its own
    layout: Layout
    details: bytes  # encoded
    context: Context
    is_reported: bool  # it came through the table, where its copies are reported

    is_on_gpu: ClassVar[bool] = False

    @property
    def device(self) -> str:
        raise NotImplementedError

    @property
    def dl_device(self) -> tuple[int, int]:
        raise NotImplementedError

    @property
    def address(self) -> int:
        raise NotImplementedError

    def numpy(self) -> Array:
        raise NotImplementedError

    def on_host(self) -> "Tensor":
        """Itself, or a copy if it is on a GPU."""
        return self

    def capsule(
        self, stream: Any, max_version: tuple[int, int] | None, copy: bool | None
    ) -> object:
        """As `__dlpack__` gives it, on its own device."""
        raise NotImplementedError

    def offer(self, is_usable: Callable[[int], bool]) -> object:
        """Something with `__dlpack__` that a framework may write through.

        It is a copy unless `is_usable(item_bytes)`.
        """
        raise NotImplementedError

    @property
    def dtype(self) -> str:
        return self.layout.dtype or ""

    @property
    def fields(self) -> Fields:
        return decode_details(self.details).fields if self.dtype.startswith("|V") else None

    @property
    def is_narrow(self) -> bool:
        return dtypes.is_narrow(self.dtype)

    def steps(self, item_bytes: int) -> list[tuple[int, int]]:
        """Each axis's stride and extent, leaving out those that a stride cannot matter on."""
        shape = self.layout.shape
        strides = self.layout.strides or row_major(shape, item_bytes)
        return [(stride, n) for stride, n in zip(strides, shape, strict=True) if n > 1]

    def is_addressable(self, item_bytes: int) -> bool:
        """DLPack counts strides in elements, and a negative one aborts PyTorch."""
        return self.address % item_bytes == 0 and (
            self.layout.strides is None
            or all(step >= 0 and step % item_bytes == 0 for step, _ in self.steps(item_bytes))
        )

    def is_dense(self, item_bytes: int) -> bool:
        expected = item_bytes
        for stride, extent in sorted(self.steps(item_bytes)):
            if stride != expected:
                return False
            expected *= extent
        return True

    @contextmanager
    def copying(self, reason: str) -> Iterator[Trace]:
        """Checks that the block may copy this tensor, and reports that it did."""
        if self.layout.mutable and reason != REQUESTED:
            advice = "use it on its GPU" if self.is_on_gpu else "use .numpy()"
            raise ZeroCopyUnavailable(
                f"writes could not be shared, because {REASONS[reason]}; {advice}", reason
            )
        self.context.allow_move(reason)
        progress = Progress()
        progress.reason = reason
        yield self.context.trace("import", progress)
        if self.is_reported:
            self.context.report_copy(self.ref_id, self.layout, progress)

    def capsule_flags(self, max_version: tuple[int, int] | None, copied: bool) -> int | None:
        """None for a capsule of the legacy kind."""
        if max_version is None or max_version[0] < 1:
            return None
        return _native.COPIED if copied else 0 if self.layout.mutable else _native.READ_ONLY

    def dl_type(self, flags: int | None) -> dtypes.DLType:
        if (dl_type := dtypes.DLPACK_TYPES.get(self.dtype)) is None:
            raise NoCapsule(f"DLPack has no type for {self.dtype}; use .numpy()")
        if flags is None and self.is_narrow:
            raise NoCapsule(f"{self.dtype} needs a consumer of DLPack 1.1; use .numpy()")
        return dl_type

    def wrap(self, memory: Region | DeviceRegion, strides: Strides, flags: int | None) -> object:
        """A capsule of this tensor's type and shape over that memory."""
        dl_type, shape = self.dl_type(flags), self.layout.shape
        if flags is not None and self.is_narrow:
            flags |= _native.PADDED
        steps = row_major(shape, 1)
        if strides is not None:
            item_bytes = dtypes.item_bytes(self.dtype)
            steps = tuple(
                stride // item_bytes if extent > 1 else dense
                for stride, extent, dense in zip(strides, shape, steps, strict=True)
            )
        return _native.make_capsule(memory, *dl_type, shape, steps, flags)
