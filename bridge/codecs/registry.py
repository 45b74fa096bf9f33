"""The codecs, in the order in which they are offered a value."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bridge._native import Progress
from bridge.codecs import table, tensor, tree_reader, tree_writer
from bridge.codecs.stored import Data
from bridge.frameworks.known import Choice
from bridge.tensors.context import Context
from bridge.tensors.payload import Payload
from bridge.wire.descriptor import Kind

Encode = Callable[[Any, Context, Progress], Payload]


class Codec(NamedTuple):
    kind: Kind
    accepts: Callable[[Any], bool]  # it may depend only on the value's type
    encode: Encode
    decode: Callable[[Any, Choice], Any]  # takes `stored.Data`


CODECS = (
    Codec("dlpack", tensor.accepts, tensor.encode, tensor.decode),
    Codec("arrow", table.accepts, table.encode, table.decode),
    Codec("tree", lambda _: True, tree_writer.encode, tree_reader.decode),
)

_BY_KIND = {codec.kind: codec for codec in CODECS}
_MOST_TYPES = 1024

# A NumPy array is its own memory, so it starts at the tensor codec's last step.
encoders: dict[type, Encode] = {np.ndarray: tensor.encoder_for().encode}


def encoder_for(value: Any) -> Encode:
    if (encode := encoders.get(type(value))) is None:
        encode = next(codec.encode for codec in CODECS if codec.accepts(value))
        if len(encoders) < _MOST_TYPES:
            encoders[type(value)] = encode
    return encode


def decode(data: Data, choice: Choice) -> Any:
    return _BY_KIND[data.layout.kind].decode(data, choice)
