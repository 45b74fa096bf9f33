"""What a client's host code may ask of the device code."""

from bridge.gpu.devices import Gpu
from bridge.gpu.devices import parse as parse_device
from bridge.gpu.exports import empty, export
from bridge.gpu.imports import Importer, upload_leaf
from bridge.gpu.source import DeviceSource, Downloads
from bridge.gpu.streams import carry as carry_streams
from bridge.gpu.tensor import check_dtype, on_gpu, to_capsule, unshared

__all__ = [
    "DeviceSource",
    "Downloads",
    "Gpu",
    "Importer",
    "carry_streams",
    "check_dtype",
    "empty",
    "export",
    "on_gpu",
    "parse_device",
    "to_capsule",
    "unshared",
    "upload_leaf",
]
