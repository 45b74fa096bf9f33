"""The codec of tables and columns: they are stored as Arrow data, and come back as they were."""

from functools import partial
from importlib import import_module
from typing import Any

from bridge._native import Progress
from bridge.codecs.stored import Stored
from bridge.frameworks import known
from bridge.frameworks.known import Choice
from bridge.tensors.context import Context
from bridge.tensors.payload import BasePayload
from bridge.wire.descriptor import Kind


def arrow() -> Any:
    """Loaded on first use, since pyarrow is slow to import."""
    return import_module("bridge.codecs.arrow")


def accepts(x: Any) -> bool:
    return known.of_table(x) is not None


def encode(x: Any, context: Context, _: Progress, within: Kind = "arrow") -> BasePayload:
    """`within` is the kind of the handle that it is to be part of."""
    data, origin = (known.of_table(x) or known.PYARROW).to_arrow(x)
    payload: BasePayload = arrow().ArrowPayload(data, partial(context.admit_copy, within), origin)
    return payload


def encode_arrow(x: Any, context: Context, _: Progress) -> BasePayload:
    payload: BasePayload = arrow().ArrowPayload(x, partial(context.admit_copy, "arrow"), None)
    return payload


def decode(stored: Stored, choice: Choice) -> Any:
    return in_framework(decode_arrow(stored), stored.layout.framework, choice.tables)


def decode_arrow(stored: Stored) -> Any:
    return arrow().read(stored.buffers[0], stored.layout)


def in_framework(data: Any, origin: str | None, wanted: str | None) -> Any:
    own, _, form = (origin or "").partition(".")
    framework = known.FOR_TABLES.get(wanted or own, known.PYARROW)
    as_put = "getting this table as it was put, rather than with framework='pyarrow',"
    module = framework.load(f"framework={wanted!r}" if wanted else as_put)
    return framework.from_arrow(module, data, form)
