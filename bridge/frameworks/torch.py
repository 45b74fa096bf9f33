"""PyTorch's tensors."""

import sys
from contextlib import suppress
from typing import Any

from bridge import _native
from bridge.errors import UnsupportedType
from bridge.frameworks.base import TensorFramework, subclass_refusal
from bridge.tensors import numpy_types
from bridge.tensors.host import HostTensor
from bridge.tensors.payload import Admit
from bridge.tensors.sources import (
    REFUSALS,
    SPARSE,
    Array,
    from_producer,
    is_a,
    out_of_reach,
    read_foreign,
)
from bridge.tensors.tensor import Tensor
from bridge.wire.descriptor import extent

_FROM_NUMPY = {"float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "bool"}
# PyTorch gives these to DLPack as whole bytes, if at all.
_STORED_AS = {
    **{f"{sign}int{bits}": f"{sign}int8" for sign in ("", "u") for bits in range(1, 8)},
    **dict.fromkeys(["bits1x8", "bits2x4", "bits4x2", "bits8"], "uint8"),
    "bits16": "int16",
}


class Torch(TensorFramework):
    name = "torch"

    def owns(self, x: Any) -> bool:
        return is_a(x, "torch", "Tensor")

    def load(self, needed_by: str) -> Any:
        module = super().load(needed_by)
        self.adopters = self.adopters or dict.fromkeys(_FROM_NUMPY, module.from_numpy)
        return module

    def as_array(self, x: Any, admit: Admit) -> tuple[Array, str | None]:
        x = _plain(torch := sys.modules["torch"], x, admit)
        if x.element_size() < 4 and (stored := _STORED_AS.get(_name_of(x.dtype))):
            x = x.view(getattr(torch, stored))
        if x.is_cpu and x.element_size() == 1 and x.is_floating_point():  # older capsules lack them
            name = _name_of(x.dtype)
            bits, _ = from_producer(x.view(torch.uint8), admit)
            return bits.view(numpy_types.resolve(name)), name
        if type(x) is torch.Tensor and x.is_cpu and x.element_size() > 1:
            with suppress(*REFUSALS):  # `__dlpack__` takes ten times as long, and has the errors
                return read_foreign(_native.open_capsule(torch.to_dlpack(x)), admit)
        return from_producer(x, admit)

    def from_tensor(self, module: Any, tensor: Tensor) -> Any:
        if not hasattr(module, tensor.dtype) or tensor.is_narrow:
            raise UnsupportedType(f"PyTorch has no {tensor.dtype} tensors; use .numpy()")
        if tensor.is_on_gpu and module.cuda.is_available():
            return module.from_dlpack(tensor)
        host = tensor.on_host()
        assert isinstance(host, HostTensor)
        # Before 2.9, PyTorch takes only the legacy capsule, and knows no 8-bit floats in one.
        if not host.dtype.startswith("float8"):
            return module.from_dlpack(host.legacy_capsule(host.is_addressable))
        bits = module.from_dlpack(host.legacy_capsule(host.is_addressable, "uint8"))
        return bits.view(getattr(module, host.dtype))

    def form_of(self, x: Any) -> str:
        torch, words = sys.modules["torch"], []
        if type(x) is torch.nn.Parameter:
            words.append("parameter")
        elif type(x) is not torch.Tensor:
            raise subclass_refusal(x, "x.as_subclass(torch.Tensor)")
        if vars(x):
            raise UnsupportedType("a tensor's attributes would be lost: put x.detach()")
        if x.requires_grad and x.is_leaf:
            words.append("grad")
        if x.element_size() < 4 and (name := _name_of(x.dtype)) in _STORED_AS:
            words.append(name)
        return ".".join(words)

    def restore(self, module: Any, x: Any, form: str, is_as_put: bool) -> Any:
        words = form.split(".")
        if _STORED_AS.get(words[-1]) == _name_of(x.dtype):
            if not hasattr(module, words[-1]):
                raise UnsupportedType(f"this PyTorch has no {words[-1]}; use framework='numpy'")
            x = x.view(getattr(module, words[-1]))
        if not is_as_put:
            return x
        needs_grad = "grad" in words and (x.is_floating_point() or x.is_complex())
        if "parameter" in words:
            return module.nn.Parameter(x, needs_grad)
        return x.requires_grad_() if needs_grad else x

    def uses_gpus(self) -> bool:
        try:
            return bool(sys.modules["torch"].cuda.is_initialized())
        except (KeyError, AttributeError):  # it has not been imported, or is half so
            return False

    def count_gpus(self) -> int:
        return int(sys.modules["torch"].cuda.device_count())

    def current_gpu(self) -> int:
        return int(sys.modules["torch"].cuda.current_device())

    def select_gpu(self, ordinal: int) -> None:
        sys.modules["torch"].cuda.set_device(ordinal)

    def current_stream(self, ordinal: int) -> object:
        return sys.modules["torch"].cuda.current_stream(ordinal)

    def select_stream(self, stream: Any) -> None:
        sys.modules["torch"].cuda.set_stream(stream)

    def selected(self, x: Any) -> Any:
        return sys.modules["torch"].cuda.device(x.device)

    def compact(self, x: Any) -> Any:
        return x.contiguous()


def _name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _plain(torch: Any, x: Any, admit: Admit) -> Any:
    if type(x) is not torch.Tensor and isinstance(x, torch.masked.MaskedTensor):
        raise UnsupportedType("a masked tensor would lose its mask: export x.to_tensor(value)")
    if x.is_nested:
        raise UnsupportedType("a nested tensor has no one shape: export x.to_padded_tensor(0)")
    if x.layout != torch.strided:
        raise UnsupportedType(SPARSE.format("tensor", "to_dense()"))
    if x.is_quantized:
        raise UnsupportedType("a quantized tensor would lose its scale: export x.dequantize()")
    if not (x.is_cpu or x.is_cuda):
        raise out_of_reach(x.device)
    if x.numel() and not _has_storage(x):
        raise UnsupportedType(
            f"this {type(x).__name__} has no memory of its own, as with a DTensor or a sharded "
            "parameter that has been freed: gather it into a plain tensor first"
        )
    x = x.detach()
    if x.is_conj() or x.is_neg():  # PyTorch's capsule refuses the first and ignores the second
        admit(x.numel() * x.element_size())
        x = x.resolve_conj().resolve_neg()
    return x


def _has_storage(x: Any) -> bool:
    """PyTorch would give a capsule all the same, with an offset from address zero."""
    try:
        storage = x.untyped_storage()
        count = x.numel() if x.is_contiguous() else extent(x.shape, x.stride(), 1)[1]
        needed = (x.storage_offset() + count) * x.element_size()
        return bool(storage.data_ptr() and needed <= storage.nbytes())
    except RuntimeError:
        return False
