"""The codec of tables and columns: they are stored as Arrow data, and come back as they were."""

from collections.abc import Sequence
from functools import cache, partial
from importlib import import_module
from typing import Any, cast

from bridge._native import Progress, Region, Session
from bridge.codecs import shared_columns, trailer
from bridge.codecs.copies.footprint import CopiedPart
from bridge.codecs.interface import Reading, Writing
from bridge.codecs.stored import Stored
from bridge.errors import BadRequest, BridgeError, UnsupportedType
from bridge.frameworks import known
from bridge.tensors.context import Context
from bridge.tensors.payload import BasePayload
from bridge.wire.descriptor import Kind, Layout

# Arrow cannot say all that there is to these frameworks' frames, so a trailer says the rest. Each
# module has `encode(x, frame, origin, admit, writing)` and `decode(source, form)`.
_FRAMES = {"pandas": "bridge.codecs.pandas_frames", "polars": "bridge.codecs.polars_frames"}
_load = cache(import_module)  # on first use, since each of these libraries is slow to import


def arrow() -> Any:
    return _load("bridge.codecs.arrow")


def accepts(x: Any) -> bool:
    return known.of_table(x) is not None


def encode(x: Any, writing: Writing, within: Kind = "arrow") -> BasePayload:
    """`within` is the kind of the handle that it is to be part of."""
    framework, admit = (
        known.of_table(x) or known.PYARROW,
        partial(writing.context.admit_copy, within),
    )
    data, origin = framework.to_arrow(x)
    if framework.name not in _FRAMES:
        (stream := arrow().ArrowPayload(data, admit, origin)).require_readable()
        return cast(BasePayload, stream)
    admit(0)
    try:
        encoded = _load(_FRAMES[framework.name]).encode(x, data, origin, admit, writing)
    except RecursionError:
        raise BadRequest("a frame is nested too deeply, or in itself") from None
    return cast(BasePayload, encoded)


def encode_sharing(x: Any, writing: Writing) -> BasePayload:
    """As `encode`, but it leaves where they are any columns that are in the arena."""
    payload = encode(x, writing)
    session = writing.context.sharing("arrow")
    if session is None or payload.in_place():
        return payload
    writing.context.policy.check_size(payload.layout.size_bytes)
    parts, last = cast(shared_columns.InParts, payload).parts()
    return shared_columns.sharing(payload, parts, last, partial(_share, session))


def _share(session: Session, address: int, size_bytes: int) -> Region | None:
    return session.share(address, size_bytes, False)


def encode_arrow(x: Any, context: Context, _: Progress) -> BasePayload:
    payload: BasePayload = arrow().ArrowPayload(x, partial(context.admit_copy, "arrow"), None)
    return payload


def decode_arrow(stored: Stored) -> Any:
    return arrow().read(stored.buffers, stored.layout)


def read(regions: Sequence[Region], layout: Layout, reading: Reading) -> Any:
    (own, form), wanted = known.split_origin(layout.framework), reading.choice.tables
    if own in _FRAMES and wanted in (None, own) and (found := trailer.find(regions)):
        _module_of(own, wanted)
        source = trailer.Source(regions, found, partial(_read_arrow, regions, layout), reading)
        try:
            return _load(_FRAMES[own]).decode(source, form)
        except (BridgeError, MemoryError):
            raise
        except Exception as error:
            raise BadRequest(f"the handle does not hold a valid frame: {error!r:.300}") from None
    data, module = _read_arrow(regions, layout), _module_of(own, wanted)
    try:
        if module.__name__ == "pandas":
            _count_conversion(data, reading)
            data = _load(_FRAMES["pandas"]).without_views(data)
        elif module.__name__ == "polars":
            _load(_FRAMES["polars"]).count_string_views(data, reading)
        return in_framework(data, layout.framework, wanted)
    except (BridgeError, MemoryError):
        raise
    except Exception as error:
        raise UnsupportedType(
            f"{module.__name__} cannot open this table ({error!r:.300}): use from_arrow, or ask "
            "for another framework"
        ) from None


def _count_conversion(data: Any, reading: Reading) -> None:
    """For pandas, which copies columns that it did not store itself."""
    reading.convert("Arrow data for pandas", "ask for 'pyarrow'")
    remedy = "ask for 'pyarrow', or put it as a pandas frame"
    size_bytes = data.get_total_buffer_size()
    reading.count_copy(size_bytes, CopiedPart("Arrow data for pandas", size_bytes, remedy))


def _read_arrow(regions: Sequence[Region], layout: Layout) -> Any:
    return arrow().read(regions, layout)


def _module_of(own: str, wanted: str | None) -> Any:
    as_put = "getting this table as it was put, rather than with framework='pyarrow',"
    framework = known.FOR_TABLES.get(wanted or own, known.PYARROW)
    return framework.load(f"framework={wanted!r}" if wanted else as_put)


def in_framework(data: Any, origin: str | None, wanted: str | None) -> Any:
    own, form = known.split_origin(origin)
    framework = known.FOR_TABLES.get(wanted or own, known.PYARROW)
    return framework.from_arrow(_module_of(own, wanted), data, form)
