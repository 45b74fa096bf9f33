"""The codecs, in the order in which they are offered a value."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bridge._native import Progress
from bridge.codecs import table, tensor, tree_reader, tree_writer
from bridge.codecs.converters import registered
from bridge.codecs.copies.account import Account, is_in_arena
from bridge.codecs.copies.footprint import CopiedPart, Footprint
from bridge.codecs.stored import Data, Stored
from bridge.codecs.tree_writer import REFUSALS, Others
from bridge.errors import BadRequest
from bridge.frameworks.known import Choice
from bridge.tensors.context import Context
from bridge.tensors.host import HostTensor
from bridge.tensors.payload import Payload
from bridge.tensors.sources import is_a
from bridge.wire.descriptor import Kind

Encode = Callable[[Any, Context, Progress], Payload]


class Codec(NamedTuple):
    kind: Kind
    accepts: Callable[[Any], bool]  # it may depend only on the value's type
    encode: Encode
    decode: Callable[[Any, Choice], Any]  # takes `stored.Data`


def _encode_table(x: Any, context: Context, progress: Progress) -> Payload:
    return table.encode(x, Others(context, progress))


def _open(stored: Stored, choice: Choice, account: Account) -> Any:
    reading = tree_reader.Reading.of(stored, choice, account)
    if stored.layout.kind == "arrow":
        return table.read(stored.buffers, stored.layout, reading)
    return tree_reader.decode(stored, reading)


def _decode_stored(stored: Stored, choice: Choice) -> Any:
    account = Account()
    value = _open(stored, choice, account)
    if not choice.is_plain:  # or else it is only on its way to a file
        account.settle(stored, value)
    return value


_TENSOR = Codec("dlpack", tensor.accepts, tensor.encode, tensor.decode)
_TABLE = Codec("arrow", table.accepts, _encode_table, _decode_stored)
_TREE = Codec("tree", lambda _: True, tree_writer.encode, _decode_stored)
CODECS = (_TENSOR, _TABLE, _TREE)

_BY_KIND = {codec.kind: codec for codec in CODECS}
_MOST_TYPES = 1024

# A NumPy array is its own memory, so it starts at the tensor codec's last step.
_encoders: dict[type, Encode] = {np.ndarray: tensor.encoder_for(is_put=True).encode}


def register(cls: type, flatten: Callable[[Any], Any], unflatten: Callable[[Any], Any]) -> None:
    """Let `put` take objects of exactly this class. Readers must register it too.

    `flatten(obj)` gives any value that `put` takes, and `unflatten(value)` gives the object again.
    """
    registered.add(cls, flatten, unflatten)
    _encoders[cls] = _TREE.encode


def _codec_for(value: Any) -> Codec:
    if type(value) in registered.splitters:
        return _TREE
    return next(codec for codec in CODECS if codec.accepts(value))


def _encoder_for(value: Any) -> Encode:
    encode = _codec_for(value).encode
    if len(_encoders) < _MOST_TYPES:
        _encoders[type(value)] = encode
    return encode


def encode(value: Any, context: Context, progress: Progress) -> Payload:
    try:
        return (_encoders.get(type(value)) or _encoder_for(value))(value, context, progress)
    except REFUSALS:
        if not (context.may_pickle or _may_be_tree(value)):
            raise
    return _encode_refused(value, context, progress, False, False)


def encode_sharing(
    shares: bool, mutable: bool, value: Any, context: Context, progress: Progress
) -> Payload:
    """As `encode`, with those arguments of `put`."""
    codec = _codec_for(value)
    if codec is _TABLE and mutable:
        raise BadRequest("mutable: a table cannot be changed in place; put its columns as arrays")
    try:
        if codec is _TENSOR:
            arguments = tensor.Arguments(mutable=mutable, is_put=True, shares=shares)
            return tensor.encode(value, context, progress, arguments)
        if codec is _TABLE:
            return table.encode_sharing(value, Others(context, progress, shares))
        return Others(context, progress, shares, mutable).encode(value)
    except REFUSALS:
        if not (context.may_pickle or _may_be_tree(value)):
            raise
    return _encode_refused(value, context, progress, shares, mutable)


def encode_exactly(value: Any, context: Context, progress: Progress) -> Payload:
    """As `encode`, but it pickles a value that has objects of classes which no converter knows."""
    if _codec_for(value) is not _TREE:
        return encode(value, context, progress)
    others = Others(context, progress)
    others.splits_classes = False
    try:
        return others.encode(value)
    except REFUSALS:
        return Others(context, progress).encode_pickled(value)


def _may_be_tree(value: Any) -> bool:
    """Some arrays and tensors are more than their elements, as masked and sparse ones are."""
    is_array = isinstance(value, np.ndarray) or is_a(value, "torch", "Tensor")
    return is_array and type(value) not in registered.splitters


def _encode_refused(
    value: Any, context: Context, progress: Progress, shares: bool, mutable: bool
) -> Payload:
    """It pickles all of the value or none, so that objects that it has twice stay one object."""
    try:
        if _may_be_tree(value):
            return Others(context, progress, shares, mutable).encode(value)
    except REFUSALS:
        if not context.may_pickle:
            raise
    return Others(context, progress, shares, mutable).encode_pickled(value)


def decode(data: Data, choice: Choice) -> Any:
    return _BY_KIND[data.layout.kind].decode(data, choice)


def footprint(data: Data) -> Footprint:
    """Opens a table or a tree, to see what that copies."""
    size_bytes = data.layout.size_bytes
    if isinstance(data, Stored):
        account = Account(is_inquiry=True)
        found = account.footprint(data, _open(data, Choice(), account))
        is_shared = is_in_arena(data)
    else:
        found = Footprint(size_bytes, 0)
        is_shared = not isinstance(data, HostTensor) or data.region.in_arena
    if is_shared:
        return found
    whole = CopiedPart("the stored data", found.shared_bytes, "use a client that is attached")
    return Footprint(0, found.copied_bytes + whole.size_bytes, (whole, *found.parts))
