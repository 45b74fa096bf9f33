"""What a client's host code may ask of the device code."""

from bridge.gpu.arena import await_written
from bridge.gpu.caller import carry as carry_streams
from bridge.gpu.devices import Gpu
from bridge.gpu.devices import parse as parse_device
from bridge.gpu.exports import empty, export
from bridge.gpu.imports import Importer, upload_leaf
from bridge.gpu.leaves import DeviceLeaves, Placed
from bridge.gpu.page_locked import page_locked
from bridge.gpu.source import DeviceSource
from bridge.gpu.tensor import DeviceTensor, check_dtype, on_gpu, to_capsule, unshared

__all__ = [
    "DeviceLeaves",
    "DeviceSource",
    "DeviceTensor",
    "Gpu",
    "Importer",
    "Placed",
    "await_written",
    "carry_streams",
    "check_dtype",
    "empty",
    "export",
    "on_gpu",
    "page_locked",
    "parse_device",
    "to_capsule",
    "unshared",
    "upload_leaf",
]
