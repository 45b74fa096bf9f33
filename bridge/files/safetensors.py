"""`.safetensors`: a JSON header after its length, then the tensors' bytes.

That format's own library cannot hand a tensor over piece by piece, nor every dtype without PyTorch.
"""

import json
import os
from functools import partial
from typing import IO, Annotated, Any

import msgspec

from bridge._native import Region, Strided
from bridge.errors import UnsupportedType
from bridge.files.streams import (
    CHUNK_BYTES,
    Contents,
    FileTensor,
    OnProgress,
    Origin,
    dict_of,
    flat_tensors,
)
from bridge.tensors import numpy_types
from bridge.tensors.pieces import Pieces
from bridge.wire.descriptor import encode
from bridge.wire.limits import MAX_DETAILS_BYTES

_DTYPES = {
    **{
        f"{code}{bits}": f"{name}{bits}"
        for code, name in (("I", "int"), ("U", "uint"))
        for bits in (8, 16, 32, 64)
    },
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",  # the file counts single elements, and PyTorch pairs of them
}
_CODES = {name: code for code, name in _DTYPES.items()}
_METADATA = "__metadata__"
_MOST_LABEL_BYTES = MAX_DETAILS_BYTES - 2048  # longer metadata is an entry of the tree instead
_LENGTH_BYTES = 8
_MOST_HEADER_BYTES = 100_000_000

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]


def read_safetensors(file: IO[bytes], on_progress: OnProgress, _check_size: object) -> Contents:
    return contents_of(*read_header(file), on_progress)


def read_header(file: IO[bytes]) -> tuple[dict[str, FileTensor], dict[str, str]]:
    """The tensors, which are read from the file later, and the metadata."""
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    start, file_bytes = _LENGTH_BYTES + length, os.fstat(file.fileno()).st_size
    if length > _MOST_HEADER_BYTES or start > file_bytes:
        raise ValueError(f"its header claims {length} bytes of {file_bytes}")
    header = msgspec.json.decode(file.read(length), type=dict[str, Any])
    metadata = msgspec.convert(header.pop(_METADATA, None) or {}, dict[str, str])

    def reader_at(offset: int) -> IO[bytes]:
        file.seek(start + offset)
        return file

    entries, tensors, end = msgspec.convert(header, dict[str, _Entry]), {}, 0
    for key, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if entry.dtype not in _DTYPES:
            raise UnsupportedType(
                f"{key!r} has the dtype {entry.dtype!r}, which Bridge cannot read"
            )
        dtype, shape = numpy_types.resolve(_DTYPES[entry.dtype]), entry.shape
        if entry.dtype == "F4":
            if not shape or shape[-1] % 2:
                raise UnsupportedType(
                    f"{key!r} is of F4, and its rows are no whole number of bytes"
                )
            shape = (*shape[:-1], shape[-1] // 2)
        tensors[key] = FileTensor(dtype, shape, False, partial(reader_at, end))
        if entry.data_offsets != (end, end := end + tensors[key].size_bytes):
            raise ValueError(f"the offsets of {key!r} do not fit its shape and its neighbours")
    if start + end != file_bytes:
        raise ValueError(f"its header describes {start + end} bytes, and it has {file_bytes}")
    return tensors, metadata


def contents_of(
    tensors: dict[str, FileTensor], metadata: dict[str, str], on_progress: OnProgress
) -> Contents:
    if len(encode(metadata)) > _MOST_LABEL_BYTES:
        return dict_of(
            tensors, on_progress, {_METADATA: ["dict", [*metadata], [*metadata.values()]]}
        )
    contents = dict_of(tensors, on_progress)
    contents.metadata = metadata
    return contents


def write_safetensors(file: IO[bytes], value: Any, origin: Origin) -> None:
    """The widest types go first, so that each tensor is aligned."""
    metadata = origin.metadata
    if isinstance(value, dict) and isinstance(value.get(_METADATA), dict):
        metadata = metadata | value.pop(_METADATA)
    tensors = sorted(
        flat_tensors(value, ".safetensors").items(), key=lambda item: -item[1].itemsize
    )
    texts = {key: v if isinstance(v, str) else json.dumps(v) for key, v in metadata.items()}
    header: dict[str, Any] = {_METADATA: texts} if texts else {}
    end = 0
    for key, array in tensors:
        name = numpy_types.bits_of(array.dtype) or str(_little_endian(array.dtype))
        if (
            key == _METADATA
            or (code := _CODES.get(name)) is None
            or (code, array.ndim) == ("F4", 0)
        ):
            raise UnsupportedType(f"a .safetensors file cannot hold {key!r}, of {name}")
        shape = (*array.shape[:-1], 2 * array.shape[-1]) if code == "F4" else array.shape
        header[key] = _Entry(code, shape, (end, end := end + array.nbytes))
    encoded = msgspec.json.encode(header)
    encoded += b" " * (-len(encoded) % _LENGTH_BYTES)
    file.write(len(encoded).to_bytes(_LENGTH_BYTES, "little") + encoded)

    def send(piece: Region) -> None:
        file.write(piece)

    pieces = Pieces(CHUNK_BYTES, send)
    for _, array in tensors:
        pieces.add(Strided.of_array(array.astype(_little_endian(array.dtype), copy=False)))
    pieces.finish()


def _little_endian(dtype: Any) -> Any:
    return dtype.newbyteorder("=") if dtype.byteorder == ">" else dtype
