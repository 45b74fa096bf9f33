"""NumPy's dtypes and masked arrays, and arrays whose dtype is more than a layout of bytes."""

import math
from typing import Any

import numpy as np

from bridge.codecs.interface import Annotated, Part, Reading, Writing, require, unshareable
from bridge.errors import UnsupportedType
from bridge.frameworks.base import subclass_refusal
from bridge.tensors import numpy_types
from bridge.tensors.sources import Array, is_a

DType = np.dtype[Any]

_MOST_HEADER_BYTES = 10_000  # of a member of an archive, as NumPy reads them


def split(x: Any, writing: Writing) -> Annotated | None:
    if type(x) is np.ndarray:
        return None if numpy_types.is_plain(x.dtype) else _split_array(x, writing)
    if isinstance(x, np.dtype):
        return Annotated("numpy.dtype", str(x), _describe(x))
    if is_a(x, "numpy.lib.npyio", "NpzFile"):  # an open file, which stands for its contents
        return Annotated("numpy.npz", _read_archive(x, writing))
    if not is_a(x, "numpy.ma", "MaskedArray"):
        return None
    if x is np.ma.masked:
        return Annotated("numpy.masked", None)
    if type(x) is not np.ma.MaskedArray:
        return None
    if type(x.data) is not np.ndarray:
        raise subclass_refusal(x.data, "a masked array over numpy.asarray(x.data)")
    mask = None if x.mask is np.ma.nomask else Part(x.mask)
    # Reading `fill_value` would set it, and a default one need not fit the dtype.
    fill: Any = x._fill_value  # type: ignore[attr-defined]
    detail = None if fill is None else Part(np.asarray(fill)), x.hardmask
    return Annotated("numpy.masked_array", {"data": Part(x.data), "mask": mask}, detail)


def _read_archive(x: Any, writing: Writing) -> dict[str, Any]:
    members = x.zip.infolist() if x.zip else ()
    least_bytes = sum(max(member.file_size - _MOST_HEADER_BYTES, 0) for member in members)
    writing.context.policy.check_size(least_bytes, False)
    return dict(x)


def _split_array(x: Array, writing: Writing) -> Annotated:
    writing.context.policy.check_size(x.size if x.dtype.hasobject else x.nbytes, False)
    if x.dtype.kind in "OT":
        if writing.mutable and x.size:
            raise unshareable(f"an array of the dtype {x.dtype}")
        return Annotated("numpy.objects", x.ravel().tolist(), (x.shape, x.dtype, x.flags.fnc))
    if x.dtype.hasobject:
        raise UnsupportedType("a structured array cannot have objects: put its fields one by one")
    bare = numpy_types.resolve(*numpy_types.describe(x.dtype))
    return Annotated("numpy.array", np.frombuffer(x.tobytes(), bare).reshape(x.shape), x.dtype)


def _describe(dtype: DType) -> dict[str, Any]:
    about: dict[str, Any] = {"metadata": dict(dtype.metadata)} if dtype.metadata else {}
    if dtype.subdtype:
        return about | {"base": dtype.base, "shape": dtype.shape}
    if dtype.kind == "T":
        return {
            "text": {k: getattr(dtype, k) for k in ("coerce", "na_object") if hasattr(dtype, k)}
        }
    if dtype.names is None or dtype.fields is None:
        return about | {"name": "object" if dtype.kind == "O" else numpy_types.describe(dtype)[0]}
    members = [dtype.fields[name] for name in dtype.names]
    layout = {
        "names": list(dtype.names),
        "formats": [member[0] for member in members],
        "offsets": [member[1] for member in members],
        "titles": [member[2] if len(member) > 2 else None for member in members],
        "itemsize": dtype.itemsize,
        "aligned": dtype.isalignedstruct,
    }
    return about | {"layout": layout, "is_record": dtype.type is np.record}


def _dtype(_: Any, about: Any, __: Reading) -> Any:
    spec: Any
    if "text" in about:
        if not hasattr(np.dtypes, "StringDType"):
            raise UnsupportedType("getting a StringDType needs NumPy 2")
        return np.dtypes.StringDType(**about["text"])
    if "base" in about:
        spec = about["base"], about["shape"]
    elif "layout" in about:
        spec = (np.record, np.dtype(about["layout"])) if about["is_record"] else about["layout"]
    else:
        spec = object if about["name"] == "object" else numpy_types.resolve(about["name"])
    return np.dtype(spec, metadata=about["metadata"]) if "metadata" in about else np.dtype(spec)


def objects_in(items: list[Any], dtype: Any = object) -> Array:
    """One element for each item, even if the items are sequences."""
    if np.dtype(dtype).kind == "T":
        return np.array(items, dtype)
    objects: Array = np.fromiter(items, object, len(items)).view(dtype)
    return objects


def _objects(items: Any, detail: Any, reading: Reading) -> Array:
    shape, dtype, is_fortran = detail
    require(dtype.kind in "OT" and math.prod(shape) == len(items), "an array's shape is wrong")
    if items:
        reading.convert("an array of objects", "give it a plain dtype")
    array = objects_in(items, dtype).reshape(shape)
    return np.asfortranarray(array) if is_fortran else array


def _array(plain: Any, dtype: Any, _: Reading) -> Any:
    require(isinstance(dtype, np.dtype) and not dtype.hasobject, "an array's dtype is unfit")
    if type(plain) is not np.ndarray:  # the caller has named another framework
        return plain
    return plain.view(dtype)


def _masked_array(parts: Any, detail: Any, _: Reading) -> Any:
    (fill, is_hard), mask = detail, np.ma.nomask if parts["mask"] is None else parts["mask"]
    masked: Any = np.ma.MaskedArray(parts["data"], mask, hard_mask=is_hard, shrink=False)
    if mask is np.ma.nomask:
        masked.shrink_mask()
    masked._fill_value = None if fill is None else fill.copy()
    return masked


REBUILDERS = {
    "numpy.array": _array,
    "numpy.dtype": _dtype,
    "numpy.masked": lambda *_: np.ma.masked,
    "numpy.masked_array": _masked_array,
    "numpy.npz": lambda plain, *_: plain,
    "numpy.objects": _objects,
}
