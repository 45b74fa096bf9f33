"""The GPUs that this process sees. Other processes number them differently, so UUIDs travel."""

import ctypes
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from bridge._native import Device, Driver
from bridge.errors import DeviceError

DL_CUDA, DL_ROCM, DL_MANAGED = 2, 10, 13
DL_GPUS = (DL_CUDA, DL_ROCM, DL_MANAGED)

# Where the wheels of PyTorch, and of the ROCm that it depends on, have their own HIP
_BUNDLED_HIP = ("torch/lib/libamdhip64.so", "_rocm_sdk_core/lib/libamdhip64.so.7")

# Also as PyTorch, JAX and CuPy print their devices.
_NAME = re.compile(r"(cuda|rocm|gpu)(?::([0-9]{1,6}))?|<(CUDA) Device ([0-9]{1,6})>")


@dataclass(frozen=True, eq=False)
class Gpu:
    native: Device
    is_cuda: bool
    ordinal: int
    uuid: str

    @property
    def name(self) -> str:
        return f"{'cuda' if self.is_cuda else 'rocm'}:{self.ordinal}"

    @property
    def dl_device(self) -> tuple[int, int]:
        return DL_CUDA if self.is_cuda else DL_ROCM, self.ordinal

    @cached_property
    def why_not_shared(self) -> str:
        """Empty if the worker can keep memory on it for other processes."""
        if self.native.is_exclusive:
            return f"{self.name} is in exclusive-process mode, so only one process may use it"
        if sum(gpu.uuid == self.uuid for gpu in visible()) > 1:
            return f"{self.name} cannot be told from another GPU, which has the same UUID"
        return "" if self.native.supports_ipc else f"the driver has no IPC for {self.name}"


@cache
def _gpus_of(driver: Driver) -> tuple[Gpu, ...]:
    return tuple(Gpu(d, driver.is_cuda, d.ordinal, d.uuid) for d in driver.devices)


def visible() -> tuple[Gpu, ...]:
    """At least one, or else raises `DeviceError` saying why there is none."""
    return _gpus_of(Driver.get())


def visible_without_framework() -> tuple[Gpu, ...]:
    """As `visible`, but it first loads any HIP that PyTorch would, as its clients have done."""
    for path in (Path(folder, name) for folder in sys.path for name in _BUNDLED_HIP):
        with suppress(OSError):
            ctypes.CDLL(str(path.absolute()))
            break
    return visible()


def numbered(ordinal: int) -> Gpu:
    gpus = visible()
    if not 0 <= ordinal < len(gpus):
        raise DeviceError(f"this process sees only {', '.join(gpu.name for gpu in gpus)}")
    return gpus[ordinal]


def of_stream(stream: int) -> Gpu:
    """For a default stream, the calling thread's current device."""
    return numbered(Driver.get().ordinal_of(stream))


def with_uuid(uuid: str) -> Gpu:
    for gpu in visible():
        if gpu.uuid == uuid:
            return gpu
    raise DeviceError(f"GPU {uuid} is not among the {len(visible())} that are visible")


def of_dlpack(device_type: int, ordinal: int) -> Gpu:
    gpu = numbered(ordinal)
    if device_type not in DL_GPUS or gpu.is_cuda == (device_type == DL_ROCM):
        raise DeviceError(f"DLPack device type {device_type} is not that of {gpu.name}")
    return gpu


def parse(device: object) -> Gpu | None:
    """Read a caller's `device`. None is the host."""
    if (text := str(device)) in ("cpu", "cpu:0"):
        return None
    try:
        if not (match := _NAME.fullmatch(text)):
            raise DeviceError("expected 'cpu', 'cuda:N' or 'rocm:N'")
        number = match[2] or match[4]
        gpu = numbered(int(number)) if number else of_stream(0)
        if match[1] == "rocm" and gpu.is_cuda:  # the reverse is how PyTorch names AMD's GPUs
            raise DeviceError("the driver is CUDA's")
    except DeviceError as error:
        raise DeviceError(f"device: {text[:80]!r} is not available: {error}") from None
    return gpu
