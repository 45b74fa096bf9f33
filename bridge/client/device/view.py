"""An imported tensor on a GPU, and moving a view between the host and a GPU."""

from typing import TYPE_CHECKING, Any, NoReturn

from msgspec.structs import replace

from bridge import _native, dtypes
from bridge._native import Attachment, DeviceRegion, Region
from bridge.client.view import View
from bridge.descriptor import Details, Layout
from bridge.errors import UnsupportedType
from bridge.formats.frameworks import load
from bridge.formats.sources import Array, OnDevice
from bridge.gpu import copies, streams
from bridge.gpu.devices import Gpu
from bridge.trace import Trace

if TYPE_CHECKING:
    from bridge.client.connection import Connection

_CUPY_TYPES = {
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "complex64", "complex128", "bool"),
}


def check_dtype(dtype: str | None) -> None:
    if dtype not in dtypes.DLPACK_TYPES:
        raise UnsupportedType(f"{dtype} has no DLPack type, so no framework could use it on a GPU")


class DeviceView(View):
    """Its data is ready on every stream, so no consumer's stream has to wait."""

    __slots__ = ("_gpu", "_memory")

    def __init__(
        self,
        ref_id: str,
        gpu: Gpu,
        memory: DeviceRegion,
        layout: Layout,
        details: Details,
        connection: "Connection",
        attachment: Attachment | None,
    ) -> None:
        self._ref_id = ref_id
        self._gpu = gpu
        self._memory = memory
        self._layout = layout
        self._details = details
        self._connection = connection
        self._attachment = attachment

    @property
    def device(self) -> str:
        return self._gpu.name

    def numpy(self) -> Array:
        return self._on_host().numpy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError(f"a tensor on {self.device} cannot reach NumPy without a copy")
        return super().__array__(dtype, copy)

    def suits_cupy(self) -> bool:
        if self._dtype == "bfloat16":
            return int(load("cupy", ".cupy()").__version__.split(".")[0]) >= 14
        return self._dtype in _CUPY_TYPES

    def cupy(self) -> Any:
        cupy = load("cupy", ".cupy()")
        if not self.suits_cupy():
            raise UnsupportedType(f"CuPy has no {self._dtype} arrays")
        return cupy.from_dlpack(self)

    def torch(self) -> Any:
        torch = self._torch()
        return torch.from_dlpack(self) if torch.cuda.is_available() else self._on_host().torch()

    def jax(self) -> Any:
        jax = self._jax()
        try:
            jax.devices("gpu")
        except RuntimeError:
            return self._on_host().jax()
        if self._is_narrow():
            raise UnsupportedType(f"JAX packs {self._dtype}; import it with device='cpu'")
        if self._suits_jax(dtypes.item_bytes(self._dtype)):
            return jax.numpy.from_dlpack(self)
        with self._copying("layout") as trace:
            return jax.numpy.from_dlpack(self._duplicate(trace))

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._gpu.dl_device

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if dl_device is not None and tuple(dl_device) != self._gpu.dl_device:
            return self._capsule_elsewhere(stream, max_version, dl_device, copy)
        view = self._duplicate(Trace("import", None)) if copy else self
        return view._device_capsule(stream, self._flags(max_version, bool(copy)))

    def __bridge_array__(self) -> NoReturn:
        raise OnDevice(self)

    @property
    def _address(self) -> int:
        return self._memory.address

    def _device_capsule(self, stream: Any, flags: int | None) -> object:
        handle = streams.from_dlpack(self._gpu, stream)
        self._gpu.native.refuse_capture(handle)
        capsule = self._wrap(self._memory, self._layout.strides, flags)
        self._memory.use_on(handle, streams.owner_of(self._gpu, handle))
        _native.release_kept()
        return capsule

    def _copied_capsule(self, stream: Any, max_version: tuple[int, int] | None) -> object:
        return self._device_capsule(stream, self._flags(max_version, True))

    def _on_host(self) -> View:
        with self._copying("to_host") as trace:
            return self._download(trace)

    def _moved(self, gpu: Gpu | None, trace: Trace) -> View:
        host = self._download(trace)
        return upload(host, gpu, trace) if gpu else host

    def _download(self, trace: Trace) -> View:
        """On the default stream, behind what most callers will have queued on this memory."""
        memory, region = self._memory, Region.allocate(self._memory.size)
        runs = [(0, 0, memory.size)]
        fence = copies.download(self._gpu, 0, region, memory.address, runs, memory, trace)
        copies.wait(fence, self._connection.copy_timeout_s)
        layout = replace(self._layout, mutable=False)
        about = (self._details, self._connection, None)
        return View(self._ref_id, region.as_read_only(), layout, *about)

    def _duplicate(self, trace: Trace) -> "DeviceView":
        """A dense, aligned copy in private memory on the same GPU."""
        if not self._is_dense(dtypes.item_bytes(self._dtype)):
            return upload(self._download(trace), self._gpu, trace)
        gpu, source = self._gpu, self._memory
        copy, runs = gpu.native.allocate(source.size), [(0, 0, source.size)]
        stream = gpu.native.own_stream()
        fence = copies.on_device(gpu, stream, copy, source.address, runs, source, trace)
        copies.wait(fence, self._connection.copy_timeout_s)
        about = (self._details, self._connection, self._attachment)
        return DeviceView(self._ref_id, gpu, copy, self._layout, *about)


def upload(view: View, gpu: Gpu, trace: Trace) -> DeviceView:
    """Copies a view on the host into private memory on a GPU."""
    check_dtype(view._dtype)
    region, layout = view._region, replace(view._layout, mutable=False)
    if not view._is_dense(dtypes.item_bytes(view._dtype)):
        region, layout = view._copy(), replace(layout, strides=None)
    memory = gpu.native.allocate(layout.size_bytes)
    fence = copies.upload(gpu, memory, region.address, region, trace)
    copies.wait(fence, view._connection.copy_timeout_s)
    about = (view._details, view._connection, view._attachment)
    return DeviceView(view._ref_id, gpu, memory, layout, *about)
