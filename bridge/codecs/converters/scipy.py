"""SciPy's sparse arrays and matrices."""

from importlib import import_module
from typing import Any

from bridge.codecs.converters import attributes
from bridge.codecs.interface import Annotated, Part, Reading, Writing, require, unshareable

# The arrays of each format that is made of them
_ARRAYS = {
    **dict.fromkeys(["csr", "csc", "bsr"], ("data", "indices", "indptr")),
    "coo": ("data", "coords"),
    "dia": ("data", "offsets"),
}
_STORED_AS = {"lil": "csr", "dok": "coo"}  # those that are made of Python's objects
_OWN_ATTRIBUTES = {
    *(key for keys in _ARRAYS.values() for key in keys),
    *("_dict", "_shape", "dtype", "maxprint", "rows"),
    *("_has_canonical_format", "_has_sorted_indices", "has_canonical_format"),
}


def _class_named(name: str) -> Any:
    layout, _, family = name.partition("_")
    is_known = (layout in _ARRAYS or layout in _STORED_AS) and family in ("array", "matrix")
    return getattr(import_module("scipy.sparse"), name) if is_known else None


def split(x: Any, writing: Writing) -> Annotated | None:
    if _class_named(name := type(x).__name__) is not type(x):
        return None
    if writing.mutable and x.format in _STORED_AS:
        raise unshareable(f"a {name}")
    extra = {key: value for key, value in vars(x).items() if key not in _OWN_ATTRIBUTES}
    bare = _split_bare(x, name)
    return attributes.annotate(bare, extra) if extra else bare


def _split_bare(x: Any, name: str) -> Annotated:
    x = x.asformat(_STORED_AS.get(x.format, x.format))
    plain = {"format": x.format, "shape": tuple(map(int, x.shape))}
    for key in _ARRAYS[x.format]:
        plain[key] = tuple(map(Part, x.coords)) if key == "coords" else Part(getattr(x, key))
    return Annotated("scipy.sparse", plain, (name, x.format == "coo" and x.has_canonical_format))


def _sparse(plain: Any, detail: Any, reading: Reading) -> Any:
    (name, is_canonical), layout = detail, plain["format"]
    require(_class_named(name), "a sparse array has no such class")
    own, _, family = name.partition("_")
    require(layout == _STORED_AS.get(own, own), "a sparse array is in the wrong format")
    kind, arrays = _class_named(f"{layout}_{family}"), [plain[key] for key in _ARRAYS[layout]]
    if reading.is_unchecked:  # SciPy's routines trust the indices
        checked = kind(tuple(arrays), plain["shape"])
        if hasattr(checked, "check_format"):
            checked.check_format(full_check=True)
        require(all(a.dtype.kind == "i" for a in plain.get("coords", arrays[1:])), "bad indices")
    # The constructor would read all of the indices, and copy them if a narrower type would do.
    x = kind.__new__(kind)
    vars(x).update(zip(_ARRAYS[layout], arrays, strict=True), _shape=plain["shape"], maxprint=50)
    if layout == "coo":
        x.has_canonical_format = bool(is_canonical)
    if own != layout:
        reading.convert(f"a {name}", "put it in the CSR format")
    return x.asformat(own)


REBUILDERS = {"scipy.sparse": _sparse}
