"""What a handle says about its data: the two MessagePack maps stored in its slot."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from bridge._native import Description
from bridge.errors import BadRequest
from bridge.ref import Ref, Route
from bridge.wire.dtypes import Field
from bridge.wire.limits import MAX_DIMENSIONS
from bridge.wire.manifest import Manifest

Kind = Literal["dlpack", "arrow", "tree"]
Form = Literal["table", "array", "chunked_array"]
Strides = tuple[int, ...] | None  # in bytes; None for row-major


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
    framework: str | None = None  # that `get` gives it in
    name: str | None = None
    # Its pickles were made by an attached client. No request sets this, so no peer can claim it.
    trusted: bool = False
    # These two are what its producer says, and are only for display.
    python_type: str | None = None  # of a tree
    rebuilt_bytes: int | None = None  # of which each reader makes objects of its own

    @property
    def is_unchecked(self) -> bool:
        """Any peer may have written this Arrow data or tree, or its producer did not parse it."""
        return self.route == "inline" or not self.shape


class Details(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """The parts that may be long."""

    built: Manifest | None = None  # None if it was published. Native code expects it to be first.
    owner: str = "python"
    metadata: dict[str, Any] = {}
    fields: tuple[Field, ...] | None = None


encode = msgspec.msgpack.Encoder().encode
decode_layout = msgspec.msgpack.Decoder(Layout).decode
decode_details = msgspec.msgpack.Decoder(Details).decode


def describe(layout: Layout, fields: tuple[Field, ...] | None = None) -> Description:
    """What the data says about itself. A session adds what its export options say."""
    return Description(layout, encode(layout), encode(Details(fields=fields)))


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
        metadata=details.metadata,
        route=layout.route,
    )
