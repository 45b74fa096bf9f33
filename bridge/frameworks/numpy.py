"""NumPy's arrays and scalars."""

from typing import Any

import numpy as np

from bridge.errors import UnsupportedType
from bridge.frameworks.base import TensorFramework, subclass_refusal
from bridge.tensors import numpy_types
from bridge.tensors.payload import Admit
from bridge.tensors.sources import Array, is_a
from bridge.tensors.tensor import Tensor

_MASKED = "a masked array would lose its mask: export x.filled(value), or data and mask separately"

_FORMS: dict[str, Any] = {"matrix": np.matrix, "memmap": np.memmap, "recarray": np.recarray}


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

    def form_of(self, x: Any) -> str:
        if type(x) is np.ndarray or isinstance(x, np.generic):
            return ""
        if _FORMS.get(type(x).__name__) is not type(x):
            raise subclass_refusal(x, "numpy.asarray(x)")
        if not numpy_types.is_plain(numpy_types.without_records(x.dtype)):
            raise subclass_refusal(x, "numpy.asarray(x)")
        return type(x).__name__

    def restore(self, module: Any, x: Any, form: str, is_as_put: bool) -> Any:
        fits = form in _FORMS and (form != "matrix" or x.ndim == 2)  # a peer may have named it
        return x.view(_FORMS[form]) if is_as_put and fits else x
