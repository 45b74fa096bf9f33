"""An imported tensor in host memory."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from bridge._native import Reader, Region, Strided
from bridge.common.policy import REASONS
from bridge.tensors import numpy_types
from bridge.tensors.sources import Array, array_over
from bridge.tensors.tensor import NoCapsule, Tensor
from bridge.wire import dtypes
from bridge.wire.descriptor import Layout, Strides, extent, tensor_bytes

CPU = (1, 0)  # as DLPack names it


@lru_cache(maxsize=4096)
def dense_reader(dtype: str, shape: tuple[int, ...]) -> Reader:
    resolved = numpy_types.resolve(dtype)
    return Reader.of_array(resolved, shape, tensor_bytes(shape, resolved.itemsize))


def is_plain(layout: Layout) -> bool:
    """Whether its dtype's name and its shape are all that it takes to read it."""
    return layout.strides is None and not (layout.dtype or "").startswith("|V")


class HostTensor(Tensor, eq=False):
    region: Region  # writable if it is `mutable`
    is_own: bool = False  # nobody else sees its memory, so consumers may have it as it is
    reader: Reader | None = None  # of its NumPy array, if that is known already

    @property
    def device(self) -> str:
        return "cpu"

    @property
    def dl_device(self) -> tuple[int, int]:
        return CPU

    @property
    def address(self) -> int:
        return self.region.address

    def numpy(self) -> Array:
        layout = self.layout
        if reader := self.reader or (is_plain(layout) and dense_reader(layout.dtype, layout.shape)):
            array: Array = reader.array_over(self.region)
            return array
        dtype = numpy_types.resolve(layout.dtype, self.fields)
        below = extent(layout.shape, layout.strides, dtype.itemsize)[0] if layout.strides else 0
        return array_over(layout.shape, dtype, self.region, below, layout.strides)

    def capsule(
        self, stream: Any, max_version: tuple[int, int] | None, copy: bool | None
    ) -> object:
        if stream is not None:
            raise ValueError(f"stream: a host tensor takes only None, got {stream!r}")
        return self._capsule(self.capsule_flags(max_version, bool(copy)), self.is_addressable, copy)

    def offer(self, is_usable: Callable[[int], bool]) -> object:
        return _Offer(self.legacy_capsule(is_usable))

    def legacy_capsule(self, is_usable: Callable[[int], bool], dtype: str = "") -> object:
        """With `dtype`, its elements show as that type, which has their size."""
        if not dtype:
            return self._capsule(None, is_usable, None)
        memory = self._expose(dtypes.item_bytes(dtype), is_usable, None)
        return replace(self, layout=replace(self.layout, dtype=dtype)).wrap(*memory, None)

    def copy(self) -> Region:
        """Copies the tensor into private memory, in row-major order."""
        region = Region.allocate(self.layout.size_bytes)
        Strided.of_array(self.numpy()).copy_to(region, 0, False)
        return region

    def reported_copy(self, reason: str) -> Region:
        if not self.is_reported:
            return self.copy()
        with self.copying(reason) as trace, trace.span(self.layout.size_bytes):
            return self.copy()

    def _capsule(
        self, flags: int | None, is_usable: Callable[[int], bool], copy: bool | None
    ) -> object:
        self.dl_type(flags)
        return self.wrap(*self._expose(dtypes.item_bytes(self.dtype), is_usable, copy), flags)

    def _expose(
        self, item_bytes: int, is_usable: Callable[[int], bool], copy: bool | None
    ) -> tuple[Region, Strides]:
        """Memory that a consumer may write to, since PyTorch ignores DLPack's read-only flag."""
        region, layout = self.region, self.layout
        if copy or not layout.size_bytes:
            return self.copy(), None
        if self.is_own:
            return (region, layout.strides) if is_usable(item_bytes) else (self.copy(), None)
        if not region.in_arena:
            # The import was a copy already. Nobody else sees it, so it may serve `copy=False`.
            return (region if copy is False else self.copy()), None
        reason = "layout"
        if is_usable(item_bytes):
            try:
                # Not one for all of its capsules, which would then show each other's writes.
                return region if layout.mutable else region.copy_on_write(), layout.strides
            except OSError:
                reason = "mapping"
        if copy is False:
            raise NoCapsule(f"copy=False, but {REASONS[reason]}")
        return self.reported_copy(reason), None


class _Offer:
    """One ready capsule, for a consumer that takes only objects."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: object) -> object:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return CPU
