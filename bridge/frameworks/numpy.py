"""NumPy's arrays and scalars."""

from typing import Any

import numpy as np

from bridge.errors import UnsupportedType
from bridge.frameworks.base import TensorFramework
from bridge.tensors.payload import Admit
from bridge.tensors.sources import Array, is_a
from bridge.tensors.tensor import Tensor

_MASKED = "a masked array would lose its mask: export x.filled(value), or data and mask separately"


class NumPy(TensorFramework):
    name = "numpy"

    def owns(self, x: Any) -> bool:
        return isinstance(x, (np.ndarray, np.generic))

    def as_array(self, x: Any, admit: Admit) -> tuple[Array, str | None]:
        if is_a(x, "numpy.ma", "MaskedArray"):
            raise UnsupportedType(_MASKED)
        return np.asarray(x), None

    def from_tensor(self, module: Any, tensor: Tensor) -> Any:
        return tensor.numpy()
