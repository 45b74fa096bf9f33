"""An imported tensor, and its way into each framework."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from bridge import _native, dtypes
from bridge._native import Attachment, DeviceRegion, Region, Strided, dense_array
from bridge.descriptor import Details, Layout, Strides, encode, make_ref, row_major
from bridge.errors import DeviceError, UnsupportedType, ZeroCopyUnavailable
from bridge.formats import numpy_types, tensors
from bridge.formats.frameworks import load
from bridge.formats.sources import Array, array_over
from bridge.gpu import devices
from bridge.gpu.devices import Gpu
from bridge.policy import REASONS, REQUESTED
from bridge.ref import Ref
from bridge.telemetry import hooks
from bridge.trace import Trace

if TYPE_CHECKING:
    from bridge.client.connection import Connection

_CPU = (1, 0)
_JAX_ALIGNMENT = 64  # JAX silently copies anything less aligned
_JAX_WITH_ANY_ORDER = (0, 10)  # 0.7 silently reads a transposed capsule as row-major


class _NoCapsule(UnsupportedType, BufferError):
    """The DLPack protocol asks for `BufferError`."""


class View:
    """A tensor from `Client.from_dlpack`.

    It, and every array made from it, stays valid until dropped, whatever becomes of the handle or
    the client. On the host it also survives the worker and a fork.
    """

    # The native lane sets these itself.
    __slots__ = (
        "__weakref__",
        "_attachment",
        "_connection",
        "_details",
        "_layout",
        "_plain_dtype",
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
        self._plain_dtype: Any = None  # NumPy's, if that and the shape are all that `numpy` needs
        self._details = details
        self._connection = connection
        self._attachment = attachment

    @property
    def ref(self) -> Ref:
        """The handle that this came from, with its metadata."""
        if not self._ref_id:
            raise AttributeError("a view from `empty` has no ref until `to_dlpack` returns one")
        return make_ref(self._ref_id, self._layout, self._details)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def device(self) -> str:
        """Where the data is, as this process numbers its GPUs."""
        return "cpu"

    def numpy(self) -> Array:
        """An array over the shared memory: read-only, unless it was exported `mutable`.

        From a GPU, a copy.
        """
        if self._plain_dtype is not None:
            array: Array = dense_array(self._region, self._plain_dtype, self._layout.shape)
            return array
        return tensors.read(self._region, self._layout, self._details.fields)

    def torch(self) -> Any:
        """A tensor over the shared memory. On the host, only `mutable` shares its writes."""
        # Before 2.9, PyTorch takes only the legacy capsule, and knows no 8-bit floats in one.
        torch = self._torch()
        if not self._dtype.startswith("float8"):
            return torch.from_dlpack(self._capsule(None, self._is_addressable))
        memory = self._expose(1, self._is_addressable, None)
        bits = torch.from_dlpack(self._wrap(*memory, None, dtypes.DLPACK_TYPES["uint8"]))
        return bits.view(getattr(torch, self._dtype))

    def cupy(self) -> Any:
        """An array over the shared GPU memory. From the host, a copy on the current GPU."""
        load("cupy", ".cupy()")
        gpu = devices.of_stream(0)
        with self._copying("to_device") as trace:
            return self._moved(gpu, trace).cupy()

    def jax(self) -> Any:
        """An array over the shared memory, if that is dense and 64-byte aligned; else a copy."""
        jax = self._jax()
        if self._is_narrow():  # JAX packs these
            array = self.numpy()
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
        if dl_device is not None and tuple(dl_device) != _CPU:
            return self._capsule_elsewhere(stream, max_version, dl_device, copy)
        if stream is not None:
            raise ValueError(f"stream: a host tensor takes only None, got {stream!r}")
        return self._capsule(self._flags(max_version, bool(copy)), self._is_addressable, copy)

    def __bridge_array__(self) -> tuple[Array, str | None]:
        """Lets an export see the kept mapping, where a capsule would hide it."""
        return self.numpy(), None if self._details.fields is not None else self._dtype

    def __repr__(self) -> str:
        where = "" if self.device == "cpu" else f" on {self.device}"
        return f"<bridge.View {self._dtype} {self.shape}{where} of {self._ref_id or 'no handle'}>"

    @property
    def _dtype(self) -> str:
        return self._layout.dtype or ""

    @property
    def _address(self) -> int:
        return self._region.address

    def _is_narrow(self) -> bool:
        return dtypes.is_narrow(self._dtype)

    def _torch(self) -> Any:
        torch = load("torch", ".torch()")
        if not hasattr(torch, self._dtype) or self._is_narrow():
            raise UnsupportedType(f"PyTorch has no {self._dtype} tensors; use .numpy()")
        return torch

    def _jax(self) -> Any:
        jax = load("jax", ".jax()")
        if self._dtype not in dtypes.DLPACK_TYPES or not hasattr(jax.numpy, self._dtype):
            raise UnsupportedType(f"JAX has no {self._dtype} arrays; use .numpy()")
        dtype = numpy_types.resolve(self._dtype)
        if (narrowed := jax.dtypes.canonicalize_dtype(dtype)) != dtype:
            raise UnsupportedType(
                f"JAX would silently turn {self._dtype} into {narrowed}; call "
                "jax.config.update('jax_enable_x64', True), or export a narrower type"
            )
        return jax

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

    def _is_dense(self, item_bytes: int) -> bool:
        expected = item_bytes
        for stride, extent in sorted(self._steps(item_bytes)):
            if stride != expected:
                return False
            expected *= extent
        return True

    def _suits_jax(self, item_bytes: int) -> bool:
        strides = [stride for stride, _ in self._steps(item_bytes)]
        is_in_order = strides == sorted(strides, reverse=True)
        if not is_in_order and self._jax().__version_info__ < _JAX_WITH_ANY_ORDER:
            return False
        return self._is_dense(item_bytes) and self._address % _JAX_ALIGNMENT == 0

    def _flags(self, max_version: tuple[int, int] | None, copied: bool) -> int | None:
        """None for a capsule of the legacy kind."""
        if max_version is None or max_version[0] < 1:
            return None
        return _native.COPIED if copied else 0 if self._layout.mutable else _native.READ_ONLY

    def _capsule(
        self, flags: int | None, usable: Callable[[int], bool], copy: bool | None = None
    ) -> object:
        self._dl_type(flags)
        return self._wrap(*self._expose(dtypes.item_bytes(self._dtype), usable, copy), flags)

    def _dl_type(self, flags: int | None) -> dtypes.DLType:
        dl_type = dtypes.DLPACK_TYPES.get(self._dtype)
        if dl_type is None:
            raise _NoCapsule(f"DLPack has no type for {self._dtype}; use .numpy()")
        if flags is None and self._is_narrow():
            raise _NoCapsule(f"{self._dtype} needs a consumer of DLPack 1.1; use .numpy()")
        return dl_type

    def _wrap(
        self,
        region: Region | DeviceRegion,
        strides: Strides,
        flags: int | None,
        as_type: dtypes.DLType | None = None,
    ) -> object:
        dl_type, item_bytes = as_type or self._dl_type(flags), dtypes.item_bytes(self._dtype)
        if flags is not None and self._is_narrow():
            flags |= _native.PADDED
        steps = row_major(self.shape, 1)
        if strides is not None:
            steps = tuple(
                stride // item_bytes if extent > 1 else dense
                for stride, extent, dense in zip(strides, self.shape, steps, strict=True)
            )
        return _native.make_capsule(region, *dl_type, self.shape, steps, flags)

    def _expose(
        self, item_bytes: int, usable: Callable[[int], bool], copy: bool | None
    ) -> tuple[Region, Strides]:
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
        with self._copying(reason) as trace, trace.span(self._layout.size_bytes):
            return self._copy()

    @contextmanager
    def _copying(self, reason: str) -> Iterator[Trace]:
        """Checks that the block may copy this view, and reports that it did."""
        if self._layout.mutable and reason != REQUESTED:
            advice = "use .numpy()" if self.device == "cpu" else "use it on its GPU"
            raise ZeroCopyUnavailable(
                f"writes could not be shared, because {REASONS[reason]}; {advice}", reason
            )
        connection = self._connection
        connection.move(reason)
        trace = connection.trace("import")
        yield trace
        if self._attachment:
            handle, layout = connection.ids.parse(self._ref_id), encode(self._layout)
            self._attachment.report_import(handle, layout, trace.started_ns, trace.id, reason)
            hooks.flush()

    def _moved(self, gpu: Gpu | None, trace: Trace) -> "View":
        """A copy on another device."""
        from bridge.client.device.view import upload

        assert gpu is not None
        return upload(self, gpu, trace)

    def _capsule_elsewhere(
        self,
        stream: Any,
        max_version: tuple[int, int] | None,
        dl_device: tuple[int, int],
        copy: bool | None,
    ) -> object:
        elsewhere = f"dl_device: this tensor is on {self.device}, not on {dl_device}"
        if copy is False:
            raise _NoCapsule(f"{elsewhere}, and copy=False")
        try:
            gpu = None if tuple(dl_device) == _CPU else devices.of_dlpack(*dl_device)
        except DeviceError as error:
            raise _NoCapsule(f"{elsewhere}, which is not available: {error}") from None
        with self._copying(REQUESTED) as trace:
            return self._moved(gpu, trace)._copied_capsule(stream, max_version)

    def _copied_capsule(self, stream: Any, max_version: tuple[int, int] | None) -> object:
        """For a view whose memory nothing else uses."""
        return self._wrap(self._region, self._layout.strides, self._flags(max_version, True))

    def _copy(self) -> Region:
        """Copies the tensor into private memory, in row-major order."""
        region = Region.allocate(self._layout.size_bytes)
        Strided.of_array(self.numpy()).copy_to(region, 0, False)
        return region


class OwnView(View):
    """Its memory is private already, so consumers may have it as it is."""

    __slots__ = ()

    def _expose(
        self, item_bytes: int, usable: Callable[[int], bool], copy: bool | None
    ) -> tuple[Region, Strides]:
        if self._layout.size_bytes and usable(item_bytes):
            return self._region, self._layout.strides
        return self._copy(), None


class _Offer:
    """One ready capsule, for a consumer that takes only objects."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: object) -> object:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU
