"""CuPy's arrays."""

import sys
from typing import Any

from bridge._native import Driver
from bridge.errors import UnsupportedType
from bridge.frameworks.base import TensorFramework
from bridge.tensors.sources import is_a
from bridge.tensors.tensor import Tensor

_DTYPES = {
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "complex64", "complex128", "bool"),
}


class CuPy(TensorFramework):
    name = "cupy"
    needs_gpu = True

    def owns(self, x: Any) -> bool:
        return is_a(x, "cupy", "ndarray")

    def from_tensor(self, module: Any, tensor: Tensor) -> Any:
        has_bfloat16 = int(module.__version__.split(".")[0]) >= 14
        if tensor.dtype not in _DTYPES and not (tensor.dtype == "bfloat16" and has_bfloat16):
            raise UnsupportedType(f"CuPy has no {tensor.dtype} arrays")
        return module.from_dlpack(tensor)

    def uses_gpus(self) -> bool:
        try:
            if sys.modules["cupy"].cuda.runtime.is_hip:
                return self.count_gpus() > 0
        except (KeyError, AttributeError, RuntimeError):  # not imported, half so, or with no GPU
            return False
        return Driver.thread_has_cuda_context()

    def count_gpus(self) -> int:
        return int(sys.modules["cupy"].cuda.runtime.getDeviceCount())

    def current_gpu(self) -> int:
        return int(sys.modules["cupy"].cuda.runtime.getDevice())

    def select_gpu(self, ordinal: int) -> None:
        sys.modules["cupy"].cuda.Device(ordinal).use()

    def current_stream(self, ordinal: int) -> object:
        return sys.modules["cupy"].cuda.get_current_stream(ordinal)

    def select_stream(self, stream: Any) -> None:
        stream.use()

    def selected(self, x: Any) -> Any:
        return x.device

    def compact(self, x: Any) -> Any:
        return x.copy(order="C")
