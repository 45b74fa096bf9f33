"""NumPy's `.npy` and `.npz`. Nothing is unpickled: an array of objects is refused."""

import io
import math
import os
import zipfile
from functools import partial
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from bridge.errors import UnsupportedType
from bridge.files.streams import Contents, FileTensor, OnProgress, dict_of, flat_tensors, one_tensor
from bridge.tensors import numpy_types
from bridge.tensors.payload import Admit
from bridge.tensors.sources import Array

_MOST_HEADER_BYTES = 1 << 20  # NumPy's own limit is passed by a record of 500 fields


def _header(file: IO[bytes], file_bytes: int) -> tuple[np.dtype[Any], tuple[int, ...], bool]:
    version = npy.read_magic(file)
    read: Any = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
    read = partial(read, max_header_size=_MOST_HEADER_BYTES)
    if version == (3, 0):  # NumPy has no public reader for it: the same, but in UTF-8
        size = int.from_bytes(file.read(4), "little")
        text = file.read(size).decode().encode("ascii", "backslashreplace")
        shape, is_fortran, dtype = read(io.BytesIO(len(text).to_bytes(4, "little") + text))
    else:
        shape, is_fortran, dtype = read(file)
    if dtype.hasobject:
        raise UnsupportedType("the file holds pickled objects, and Bridge unpickles nothing")
    if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize > file_bytes - file.tell():
        raise ValueError(f"its {file_bytes} bytes do not hold an array of {dtype} {shape}")
    return dtype, shape, is_fortran


def _is_array(file: IO[bytes]) -> bool:
    start = file.read(len(npy.MAGIC_PREFIX))
    file.seek(0)
    return start == npy.MAGIC_PREFIX


def read_npy(file: IO[bytes], on_progress: OnProgress, check_size: Admit) -> Contents:
    """Either form, whatever the file's name, as with `numpy.load`."""
    if not _is_array(file):
        return _read_archive(file, on_progress, check_size)
    header, start = _header(file, os.fstat(file.fileno()).st_size), file.tell()

    def rewound() -> IO[bytes]:
        file.seek(start)
        return file

    return one_tensor(FileTensor(*header, rewound), on_progress)


read_npz = read_npy


def _read_archive(file: IO[bytes], on_progress: OnProgress, check_size: Admit) -> Contents:
    """A member that is no array is given as its bytes."""
    archive = zipfile.ZipFile(file)

    def past_header(member: zipfile.ZipInfo) -> IO[bytes]:
        _header(reader := archive.open(member), member.file_size)
        return reader

    tensors, others, other_bytes = {}, {}, 0
    for member in archive.infolist():
        if member.flag_bits & 1:
            raise NotImplementedError("it is encrypted")
        key = member.filename.removesuffix(".npy")
        if _is_array(reader := archive.open(member)):
            tensors[key] = FileTensor(
                *_header(reader, member.file_size), partial(past_header, member)
            )
        else:
            check_size(other_bytes := other_bytes + member.file_size, exact=False)
            others[key] = reader.read()
    return dict_of(tensors, on_progress, others)


def _portable(array: Array, suffix: str) -> Array:
    """NumPy would write bfloat16 and the like as anonymous bytes."""
    name = numpy_types.bits_of(array.dtype)
    if name or array.dtype.isbuiltin == 2 or array.dtype.hasobject:
        raise UnsupportedType(
            f"a {suffix} file cannot hold {name or array.dtype}; try .safetensors"
        )
    return array


def write_npy(file: IO[bytes], value: Any, _labels: object) -> None:
    if not isinstance(value, np.ndarray | np.generic):
        raise UnsupportedType(
            f"a .npy file holds one tensor, but this handle holds a {type(value).__name__}; "
            "use .npz or .safetensors for a tree, and .arrow or .parquet for a table"
        )
    npy.write_array(file, _portable(np.asarray(value), ".npy"), allow_pickle=False)


def write_npz(file: IO[bytes], value: Any, _labels: object) -> None:
    keys = [key for key, x in value.items() if type(x) is bytes] if isinstance(value, dict) else []
    others = {str(key): value.pop(key) for key in keys}
    tensors = {key: _portable(array, ".npz") for key, array in flat_tensors(value, ".npz").items()}
    with zipfile.ZipFile(file, "w") as archive:  # `savez` takes some names for its own arguments
        for key, array in tensors.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, array, allow_pickle=False)
        for key, data in others.items():
            archive.writestr(key, data)
