"""PyTorch's tensors that are sparse, quantized or have attributes; its dtypes, devices, sizes."""

from typing import Any

import torch

from bridge.codecs.converters import attributes
from bridge.codecs.interface import Annotated, Part, Reading, Writing, require
from bridge.frameworks import known

_TORCH = known.FOR_TENSORS["torch"]
_INDICES = {
    "sparse_coo": ("_indices",),
    **dict.fromkeys(["sparse_csr", "sparse_bsr"], ("crow_indices", "col_indices")),
    **dict.fromkeys(["sparse_csc", "sparse_bsc"], ("ccol_indices", "row_indices")),
}


def _name_of(constant: Any) -> str:
    return str(constant).removeprefix("torch.")


def split(x: Any, _: Writing) -> Annotated | None:
    if type(x) is torch.dtype:
        return Annotated("torch.dtype", _name_of(x))
    if type(x) is torch.device:
        return Annotated("torch.device", str(x))
    if type(x) is torch.Size:
        return Annotated("class.size", tuple(x))
    if type(x) not in (torch.Tensor, torch.nn.Parameter) or x.is_nested:
        return None
    if vars(x):
        return attributes.annotate(_without_attributes(x), dict(vars(x)))
    if x.layout is not torch.strided and _name_of(x.layout) in _INDICES:
        return _split_sparse(x.detach(), _TORCH.form_of(x))
    return _split_quantized(x.detach(), _TORCH.form_of(x)) if x.is_quantized else None


def _without_attributes(x: Any) -> Any:
    if type(x) is torch.nn.Parameter:
        return torch.nn.Parameter(x.detach(), x.requires_grad)
    return x.detach().requires_grad_(x.requires_grad and x.is_leaf)


def _split_sparse(x: Any, form: str) -> Annotated:
    layout, is_coo = _name_of(x.layout), x.layout is torch.sparse_coo
    plain = {key.lstrip("_"): Part(getattr(x, key)()) for key in _INDICES[layout]}
    values = Part(x._values() if is_coo else x.values())
    about = {"values": values, "layout": layout, "shape": tuple(x.shape)}
    return Annotated("torch.sparse", plain | about, (form, is_coo and x.is_coalesced()))


def _sparse(plain: Any, detail: Any, reading: Reading) -> Any:
    (form, is_coalesced), layout = detail, plain["layout"]
    parts = *(plain[key.lstrip("_")] for key in _INDICES[layout]), plain["values"], plain["shape"]
    options = {"check_invariants": reading.is_unchecked, "device": plain["values"].device}
    if layout == "sparse_coo":
        x = torch.sparse_coo_tensor(*parts, is_coalesced=is_coalesced, **options)
    else:
        x = torch.sparse_compressed_tensor(*parts, layout=getattr(torch, layout), **options)
    return _TORCH.restore(torch, x, form, True)


def _split_quantized(x: Any, form: str) -> Annotated:
    if x.qscheme() == torch.per_tensor_affine:
        scaling = {"scale": x.q_scale(), "zero_point": x.q_zero_point()}
    else:
        scaling = {
            "scales": Part(x.q_per_channel_scales()),
            "zero_points": Part(x.q_per_channel_zero_points()),
            "axis": x.q_per_channel_axis(),
        }
    plain = {"integers": Part(x.int_repr().contiguous()), **scaling}
    return Annotated("torch.quantized", plain, (form, x.dtype, tuple(x.shape)))


def _quantized(plain: Any, detail: Any, _: Reading) -> Any:
    (form, dtype, shape), scaling = detail, dict(plain)
    integers = scaling.pop("integers")
    make = (
        torch._empty_affine_quantized
        if "scale" in plain
        else torch._empty_per_channel_affine_quantized
    )
    x = make(shape, dtype=dtype, device=integers.device, **scaling)
    storage = integers.untyped_storage()
    require(x.untyped_storage().nbytes() <= storage.nbytes(), "a quantized tensor is too short")
    if "axis" in plain:
        sizes = {len(plain["scales"]), len(plain["zero_points"]), shape[plain["axis"]]}
        require(len(sizes) == 1, "a quantized tensor lacks scales")
    return _TORCH.restore(torch, x.set_(storage, 0, shape, x.stride()), form, True)


def _dtype(name: str, *_: object) -> Any:
    require(type(vars(torch).get(name)) is torch.dtype, f"PyTorch has no dtype {name!r:.80}")
    return getattr(torch, name)


REBUILDERS = {
    "torch.device": lambda name, *_: torch.device(name),
    "torch.dtype": _dtype,
    "torch.quantized": _quantized,
    "torch.sparse": _sparse,
}
