"""An imported tensor, and its way into each framework."""

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any

from bridge import _native, dtypes
from bridge._native import Attachment, Region, Strided
from bridge.descriptor import Details, Layout, encode, make_ref, row_major
from bridge.errors import UnsupportedType, ZeroCopyUnavailable
from bridge.formats import tensors
from bridge.formats.sources import Array, array_over
from bridge.policy import REASONS
from bridge.ref import Ref

if TYPE_CHECKING:
    from bridge.client.connection import Connection

_CPU = (1, 0)
_JAX_ALIGNMENT = 64  # JAX silently copies anything less aligned


class _NoCapsule(UnsupportedType, BufferError):
    """The DLPack protocol asks for `BufferError`."""


class View:
    """A tensor from `Client.from_dlpack`.

    It, and every array made from it, stays valid until dropped, whatever becomes of the handle,
    the client or the worker.
    """

    __slots__ = (
        "__weakref__",
        "_attachment",
        "_connection",
        "_details",
        "_layout",
        "_ref_id",
        "_region",
    )

    def __init__(
        self,
        ref_id: str,
        region: Region,
        layout: Layout,
        details: Details,
        connection: "Connection",
        attachment: Attachment | None,
    ) -> None:
        self._ref_id = ref_id
        self._region = region.as_writable() if layout.mutable else region
        self._layout = layout
        self._details = details
        self._connection = connection
        self._attachment = attachment

    @property
    def ref(self) -> Ref:
        """The handle that this came from, with its metadata."""
        return make_ref(self._ref_id, self._layout, self._details)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    def numpy(self) -> Array:
        """An array over the shared memory: read-only, unless it was exported `mutable`."""
        return tensors.read(self._region, self._layout, self._details.fields)

    def torch(self) -> Any:
        """A tensor over the shared memory. Writes stay local, unless it was exported `mutable`."""
        torch = _framework("torch")
        if not hasattr(torch, self._dtype) or self._is_narrow():
            raise UnsupportedType(f"PyTorch has no {self._dtype} tensors; use .numpy()")
        return torch.from_dlpack(self._capsule(0, self._is_addressable))

    def jax(self) -> Any:
        """An array over the shared memory, if that is dense and 64-byte aligned; else a copy."""
        jax = _framework("jax")
        array = self.numpy()
        if self._dtype not in dtypes.DLPACK_TYPES or not hasattr(jax.numpy, self._dtype):
            raise UnsupportedType(f"JAX has no {self._dtype} arrays; use .numpy()")
        if (narrowed := jax.dtypes.canonicalize_dtype(array.dtype)) != array.dtype:
            raise UnsupportedType(
                f"JAX would silently turn {self._dtype} into {narrowed}; call "
                "jax.config.update('jax_enable_x64', True), or export a narrower type"
            )
        if self._is_narrow():  # JAX packs these
            return jax.numpy.asarray(
                array_over(array.shape, array.dtype, self._fall_back("layout"))
            )
        return jax.numpy.from_dlpack(_Offer(self._capsule(None, self._suits_jax)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        array = self.numpy()
        if dtype is not None and array.dtype != dtype:
            if copy is False:
                raise ValueError(f"{array.dtype} cannot become {dtype} without a copy")
            return array.astype(dtype)
        return array.copy() if copy else array

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if stream is not None:
            raise ValueError(f"stream: a host tensor takes only None, got {stream!r}")
        if dl_device is not None and tuple(dl_device) != _CPU:
            raise _NoCapsule(f"dl_device: this tensor is on the host, not on {dl_device}")
        flags = None
        if max_version is not None and max_version[0] >= 1:
            flags = 0 if copy or self._layout.mutable else _native.READ_ONLY
        return self._capsule(flags, self._is_addressable, copy)

    def __bridge_array__(self) -> tuple[Array, str | None]:
        """Lets an export see the kept mapping, where a capsule would hide it."""
        return self.numpy(), None if self._details.fields is not None else self._dtype

    def __repr__(self) -> str:
        return f"<bridge.View {self._dtype} {self.shape} of {self._ref_id}>"

    @property
    def _dtype(self) -> str:
        return self._layout.dtype or ""

    def _is_narrow(self) -> bool:
        dl_type = dtypes.DLPACK_TYPES.get(self._dtype)
        return dl_type is not None and dl_type.bits * dl_type.lanes < 8

    def _steps(self, item_bytes: int) -> list[tuple[int, int]]:
        """Each axis's stride and extent, leaving out those that a stride cannot matter on."""
        strides = self._layout.strides or row_major(self.shape, item_bytes)
        return [(stride, n) for stride, n in zip(strides, self.shape, strict=True) if n > 1]

    def _is_addressable(self, item_bytes: int) -> bool:
        """DLPack counts strides in elements, and a negative one aborts PyTorch."""
        return self._region.address % item_bytes == 0 and (
            self._layout.strides is None
            or all(step >= 0 and step % item_bytes == 0 for step, _ in self._steps(item_bytes))
        )

    def _suits_jax(self, item_bytes: int) -> bool:
        expected = item_bytes
        for stride, extent in sorted(self._steps(item_bytes)):
            if stride != expected:
                return False
            expected *= extent
        return self._region.address % _JAX_ALIGNMENT == 0

    def _capsule(
        self, flags: int | None, usable: Callable[[int], bool], copy: bool | None = None
    ) -> object:
        """A capsule, of the legacy kind if `flags` is None."""
        dl_type = dtypes.DLPACK_TYPES.get(self._dtype)
        if dl_type is None:
            raise _NoCapsule(f"DLPack has no type for {self._dtype}; use .numpy()")
        if self._is_narrow():
            if flags is None:
                raise _NoCapsule(f"{self._dtype} needs a consumer of DLPack 1.1; use .numpy()")
            flags |= _native.PADDED
        item_bytes = dtypes.item_bytes(self._dtype)
        region, strides = self._expose(item_bytes, usable, copy)
        if copy and flags is not None:
            flags |= _native.COPIED
        steps = row_major(self.shape, 1)
        if strides is not None:
            steps = tuple(
                stride // item_bytes if extent > 1 else dense
                for stride, extent, dense in zip(strides, self.shape, steps, strict=True)
            )
        return _native.make_capsule(region, *dl_type, self.shape, steps, flags)

    def _expose(
        self, item_bytes: int, usable: Callable[[int], bool], copy: bool | None
    ) -> tuple[Region, tuple[int, ...] | None]:
        """Memory that a consumer may write to, since PyTorch ignores DLPack's read-only flag."""
        region, layout = self._region, self._layout
        if copy or not layout.size_bytes:
            return self._copy(), None
        if not region.in_arena:
            # The import was a copy already. Nobody else sees it, so it may serve `copy=False`.
            return (region if copy is False else self._copy()), None
        reason = "layout"
        if usable(item_bytes):
            try:
                # Never kept for the next capsule, which would then show this one's writes.
                return region if layout.mutable else region.copy_on_write(), layout.strides
            except OSError:
                reason = "mapping"
        if copy is False:
            raise _NoCapsule(f"copy=False, but {REASONS[reason]}")
        return self._fall_back(reason), None

    def _fall_back(self, reason: str) -> Region:
        if self._attachment is None:
            return self._copy()
        if self._layout.mutable:
            raise ZeroCopyUnavailable(
                f"writes could not be shared, because {REASONS[reason]}; use .numpy()", reason
            )
        started_ns = _native.now_ns()
        self._connection.fall_back(reason)
        region = self._copy()
        handle = self._connection.ids.parse(self._ref_id)
        self._attachment.report_copy(handle, encode(self._layout), reason, started_ns)
        return region

    def _copy(self) -> Region:
        """Copies the tensor into private memory, in row-major order."""
        region = Region.allocate(self._layout.size_bytes)
        Strided.of_array(self.numpy()).copy_to(region, 0, False)
        return region


class _Offer:
    """One ready capsule, for a consumer that takes only objects."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: object) -> object:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU


def _framework(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise ImportError(f".{name}() needs the {name} package: {error}", name=name) from error
