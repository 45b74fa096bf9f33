"""What a handle says about its data: the two MessagePack maps stored in its slot."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from bridge.dtypes import Field
from bridge.errors import BadRequest
from bridge.ref import Ref, Route, check_handle_name

Kind = Literal["dlpack", "arrow", "tree"]
Form = Literal["table", "array", "chunked_array"]
Strides = tuple[int, ...] | None  # in bytes; None for row-major

MAX_DIMENSIONS = 64
MAX_DETAILS_BYTES = 1 << 20
MAX_METADATA_DEPTH = 32


class Layout(msgspec.Struct, frozen=True, omit_defaults=True):
    """How to read the bytes. An Arrow handle's bytes are one IPC stream."""

    kind: Kind
    dtype: str | None
    shape: tuple[int, ...]
    size_bytes: int
    route: Route = "staged"
    strides: Strides = None
    form: Form = "table"
    mutable: bool = False
    device: str = "cpu"  # as its producer numbers it
    uuid: str | None = None  # of that GPU, even where the bytes had to go to the host arena
    name: str | None = None  # as in its details, for telemetry

    @property
    def is_unchecked(self) -> bool:
        """Any peer may have written this Arrow data or tree, or its producer did not parse it."""
        return self.route == "inline" or not self.shape


class Details(msgspec.Struct, frozen=True, omit_defaults=True):
    """The parts that may be long."""

    owner: str = "python"
    metadata: dict[str, Any] = {}
    fields: tuple[Field, ...] | None = None
    framework: str | None = None  # that `get` gives it in
    name: str | None = None


class Labels(NamedTuple):
    """What an export's caller says about its handle, checked."""

    details: Details
    encoded: bytes
    ttl_s: float | None
    transient: bool  # it is about to be sent or named, and ends with its producer if it is not
    producer: int = 0  # an attached client's session, if it is to count as that one's


encode = msgspec.msgpack.Encoder().encode
decode_layout = msgspec.msgpack.Decoder(Layout).decode
decode_details = msgspec.msgpack.Decoder(Details).decode


def make_labels(
    owner: object,
    metadata: object,
    fields: tuple[Field, ...] | None,
    ttl_s: float | None,
    framework: str | None = None,
    name: object = None,
    transient: bool = False,
) -> Labels:
    if not isinstance(owner, str):
        raise BadRequest(f"owner: expected a string, got {type(owner).__name__}")
    if metadata is not None and not isinstance(metadata, Mapping):
        raise BadRequest(f"metadata: expected a dict, got {type(metadata).__name__}")
    values = _plain(metadata, "metadata", 0) if metadata else {}
    checked = None if name is None else check_handle_name(name)
    details = Details(str(owner), values, fields, framework, checked)
    try:
        encoded = encode(details)
    except UnicodeError as error:
        raise BadRequest(f"owner and metadata must be valid Unicode: {error}") from None
    if len(encoded) > MAX_DETAILS_BYTES:
        raise BadRequest(
            f"metadata: takes {len(encoded)} bytes, and the limit is {MAX_DETAILS_BYTES}; "
            "export large values as handles of their own"
        )
    ttl_s = None if ttl_s is None else _check_ttl(ttl_s)
    return Labels(details, encoded, ttl_s, transient or name is not None)


def _plain(value: Any, path: str, depth: int) -> Any:
    """A copy of `value` made of JSON types only."""
    if depth > MAX_METADATA_DEPTH:
        raise BadRequest(f"metadata: nested deeper than {MAX_METADATA_DEPTH} levels")
    if getattr(value, "ndim", None) == 0 and hasattr(value, "item"):  # a framework's scalar
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int) and -(1 << 63) <= value < 1 << 64:
        return int(value)
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    if isinstance(value, list | tuple):
        return [_plain(item, f"{path}[{i}]", depth + 1) for i, item in enumerate(value)]
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise BadRequest(f"{path}: keys must be strings")
        return {
            str.__str__(key): _plain(item, f"{path}[{key[:40]!r}]", depth + 1)
            for key, item in value.items()
        }
    found = value if isinstance(value, float) else type(value).__name__
    raise BadRequest(
        f"{path}: expected a JSON value (string, finite number of up to 64 bits, bool, None, "
        f"list or dict), got {found}"
    )


def _check_ttl(ttl_s: float) -> float | None:
    if isinstance(ttl_s, bool) or not isinstance(ttl_s, numbers.Real) or not ttl_s >= 0:
        raise BadRequest(f"ttl_s: expected seconds, zero or more, got {ttl_s!r}")
    return None if math.isinf(ttl_s) else float(ttl_s)


def tensor_bytes(shape: Sequence[int], item_bytes: int) -> int:
    """The packed size of a tensor whose shape came from a caller or a peer."""
    if len(shape) > MAX_DIMENSIONS:
        raise BadRequest(f"shape: has {len(shape)} dimensions, and the limit is {MAX_DIMENSIONS}")
    if min(shape, default=0) < 0:
        raise BadRequest(f"shape: expected extents of zero or more, got {tuple(shape)}")
    size = math.prod(shape) * item_bytes
    if not size and (math.prod(filter(None, shape)) * max(item_bytes, 1)) >> 63:
        raise BadRequest(f"shape: the strides of {tuple(shape)} overflow 64 bits")
    return size


def row_major(shape: Sequence[int], item_bytes: int) -> tuple[int, ...]:
    strides = []
    for extent in reversed(shape):
        strides.append(item_bytes)
        item_bytes *= extent or 1
    return tuple(reversed(strides))


def extent(shape: Sequence[int], strides: Sequence[int], item_bytes: int) -> tuple[int, int]:
    """The bytes below the first element, and those from the lowest to past the highest."""
    if 0 in shape:
        return 0, 0
    reaches = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
    return -sum(r for r in reaches if r < 0), sum(map(abs, reaches)) + item_bytes


def make_ref(ref_id: str, layout: Layout, details: Details) -> Ref:
    return Ref(
        kind=layout.kind,
        device=layout.device,
        dtype=layout.dtype,
        shape=layout.shape,
        owner=details.owner,
        ref=ref_id,
        copy=layout.route != "shared",
        bytes=layout.size_bytes,
        metadata=details.metadata or {},  # views with none share one `Details`
        route=layout.route,
    )
