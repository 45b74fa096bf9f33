"""Streams, as callers and the DLPack protocol name them. A handle of 0 is the default stream."""

import operator
import sys
from typing import Any

from bridge.errors import BadRequest, UnsupportedType
from bridge.gpu import devices
from bridge.gpu.devices import Gpu
from bridge.tensors.sources import is_a

_LEGACY, PER_THREAD = 1, 2
_LOWEST_ADDRESS = 4096


def parse(stream: Any, field: str = "stream") -> int:
    """The handle in an integer, a CuPy or PyTorch stream, or anything with `__cuda_stream__`."""
    value = stream
    if hasattr(stream, "cuda_stream"):
        value = stream.cuda_stream
    elif hasattr(stream, "ptr"):
        value = stream.ptr
    elif hasattr(stream, "__cuda_stream__"):
        _, value = stream.__cuda_stream__()
    elif is_a(stream, "torch", "Stream") and stream.device.type == "cuda":  # `torch.accelerator`'s
        fields = {key: getattr(stream, key) for key in ("stream_id", "device_index", "device_type")}
        value = sys.modules["torch"].cuda.Stream(**fields).cuda_stream
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise UnsupportedType(
            f"{field}: expected a stream or its handle, got {type(stream).__name__}"
        )
    handle = operator.index(value)
    return 0 if handle == _LEGACY else handle


def check(handle: int, field: str = "stream") -> int:
    """The driver would follow any other number as a pointer."""
    if handle not in (0, PER_THREAD) and not _LOWEST_ADDRESS <= handle < 1 << 63:
        raise BadRequest(f"{field}: expected 0, 1, 2 or a stream's address, got {handle}")
    return handle


def gpu_of(stream: Any, handle: int) -> Gpu:
    """A default stream's handle does not tell its device, but its object may."""
    ordinal = getattr(stream, "device_index", getattr(stream, "device_id", None))
    if isinstance(ordinal, int) and ordinal >= 0:
        return devices.numbered(ordinal)
    return devices.of_stream(handle)


def to_dlpack(gpu: Gpu, handle: int) -> int:
    """What to pass as `__dlpack__(stream=...)`."""
    return _LEGACY if gpu.is_cuda and not handle else handle


def from_dlpack(gpu: Gpu, stream: Any) -> int:
    """Read `__dlpack__`'s `stream`. With -1 the consumer names none, so the default is assumed."""
    if stream is None:
        return 0
    if isinstance(stream, int):
        if stream == -1:
            return 0
        if stream in ((0,) if gpu.is_cuda else (_LEGACY, PER_THREAD)):
            raise BadRequest(f"stream: DLPack gives {stream} no meaning on {gpu.name}")
    return check(parse(stream))


def owner_of(gpu: Gpu, handle: int) -> object:
    """The object to keep so that the stream is not destroyed. PyTorch never destroys one."""
    current_stream = getattr(sys.modules.get("cupy.cuda"), "get_current_stream", None)
    if handle > PER_THREAD and current_stream:
        current = current_stream(gpu.ordinal)
        return current if current.ptr == handle else None
    return None
