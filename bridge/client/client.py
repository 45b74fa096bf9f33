"""The public client."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from typing import Any, Self, TypeVar

from bridge._native import Attachment, Region, now_ns
from bridge.client.connection import Connection
from bridge.client.view import View
from bridge.config import Settings
from bridge.descriptor import (
    Details,
    Kind,
    Layout,
    check_ttl,
    decode_details,
    decode_layout,
    make_details,
    make_ref,
)
from bridge.endpoint import Endpoint
from bridge.errors import ZeroCopyUnavailable, handle_not_found, invalid_kind
from bridge.formats import tensors
from bridge.formats.payload import Payload
from bridge.formats.sources import Array, array_over
from bridge.policy import REASONS
from bridge.ref import Ref, RefLike, id_of
from bridge.wire.messages import Close, Done, GetStats, Stats

T = TypeVar("T")
_Build = Callable[[str, Region, Layout, Details, Connection, Attachment | None], T]


class Client:
    """A connection to a worker, from `bridge.connect`.

    It may be used from any thread, from finalizers, and on both sides of a fork.
    """

    def __init__(self, endpoint: Endpoint, settings: Settings) -> None:
        self._connection = connection = Connection(endpoint, settings)
        self._admit_tensor = partial(connection.admit_copy, "dlpack")
        self._disconnect = weakref.finalize(self, connection.close)
        self._disconnect.atexit = False  # other finalizers may still want to close their handles

    @property
    def endpoint(self) -> str:
        return self._connection.transport.endpoint.url

    def to_dlpack(
        self,
        x: Any,
        *,
        metadata: Mapping[str, Any] | None = None,
        owner: str = "python",
        ttl_s: float | None = None,
        device: str | None = None,
        dtype: Any = None,
        shape: int | Sequence[int] | None = None,
        mutable: bool = False,
    ) -> Ref:
        """Export a tensor or a buffer. Copies it into the arena unless it is already there.

        `dtype` says how to read raw bytes, and `shape` reshapes. With `mutable`, importers may
        write to the handle's memory, and see each other's writes.
        """
        started_ns = now_ns()
        _check_device(device)
        payload = tensors.TensorPayload(x, dtype, shape, bool(mutable), self._admit_tensor)
        labels = make_details(owner, metadata, payload.fields)
        ref = self._export(payload, labels, check_ttl(ttl_s), started_ns)
        if not mutable:
            tensors.freeze(x)
        return ref

    def to_arrow(
        self,
        x: Any,
        *,
        metadata: Mapping[str, Any] | None = None,
        owner: str = "python",
        ttl_s: float | None = None,
    ) -> Ref:
        """Export anything with the Arrow PyCapsule interface. Copies it into the arena once."""
        arrow = _arrow()
        started_ns = now_ns()
        # Before reading `x`, which may be a stream that can be read only once.
        labels, ttl_s = make_details(owner, metadata, None), check_ttl(ttl_s)
        payload = arrow.ArrowPayload(x, partial(self._connection.admit_copy, "arrow"))
        return self._export(payload, labels, ttl_s, started_ns)

    def from_dlpack(self, ref: RefLike, *, take: bool = False) -> View:
        """Import a tensor. With `take`, also close its handle; of several takers, one succeeds."""
        return self._import(ref, "dlpack", take, View)

    def from_arrow(self, ref: RefLike, *, take: bool = False) -> Any:
        """Import a `pyarrow.Table`, or an array if one was exported."""
        read = _arrow().read
        return self._import(ref, "arrow", take, lambda _, region, layout, *__: read(region, layout))

    def empty(
        self, shape: int | Sequence[int], dtype: Any = "float64", *, device: str | None = None
    ) -> Array:
        """An uninitialised array in the arena, so that exporting it copies nothing."""
        _check_device(device)
        extents, resolved, size_bytes = tensors.blank(shape, dtype)
        connection = self._connection
        connection.policy.check_size(size_bytes)
        if direct := connection.direct_for("dlpack"):
            region, _ = direct.borrow("dlpack", size_bytes, False, 1)
        else:
            connection.fall_back(connection.obstacle("dlpack"))
            region = Region.allocate(size_bytes)
        return array_over(extents, resolved, region)

    def close(self, ref: RefLike) -> None:
        """Close a handle for everyone. Its views stay valid. An unknown or closed one is fine."""
        connection, ref_id = self._connection, id_of(ref)
        if direct := connection.direct:
            direct.run(direct.attachment.close, connection.ids.parse(ref_id), now_ns())
        else:
            connection.transport.call(Close(ref_id), Done)

    def stats(self) -> Stats:
        return self._connection.transport.call(GetStats(), Stats)

    def disconnect(self) -> None:
        """End this client's calls. Its views stay valid, and its handles become orphans."""
        self._disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.disconnect()

    def __repr__(self) -> str:
        return f"<bridge.Client endpoint={self.endpoint!r}>"

    def __reduce__(self) -> Any:
        raise TypeError("a Client cannot be pickled: send client.endpoint, and connect there")

    def _export(
        self, payload: Payload, labels: tuple[Details, bytes], ttl_s: float | None, started_ns: int
    ) -> Ref:
        connection, layout = self._connection, payload.layout
        connection.policy.check_size(layout.size_bytes)
        details, encoded = labels
        if direct := connection.direct_for(layout.kind):
            handle, layout = direct.export(payload, encoded, ttl_s, started_ns)
            return make_ref(connection.ids.format(handle), layout, details)
        reason = connection.obstacle(layout.kind)
        if layout.mutable:
            raise ZeroCopyUnavailable(f"mutable=True needs sharing, but {REASONS[reason]}", reason)
        connection.fall_back(reason)
        return connection.inline.export(payload, details, ttl_s, reason)

    def _import(self, ref: RefLike, kind: Kind, take: bool, build: _Build[T]) -> T:
        started_ns = now_ns()
        connection, ref_id, take = self._connection, id_of(ref), bool(take)
        direct = connection.direct_for(kind)
        if direct is None:
            connection.fall_back(reason := connection.obstacle(kind))
            copied = connection.inline.open(ref_id, kind, take, reason)
            return build(ref_id, *copied, connection, None)
        attachment, handle = direct.attachment, connection.ids.parse(ref_id)
        if (opened := direct.run(attachment.open, handle)) is None:
            raise handle_not_found(ref_id)
        region, encoded, details = opened
        if (layout := decode_layout(encoded)).kind != kind:
            del opened, region  # or the traceback would keep the block pinned
            raise invalid_kind(ref_id, layout.kind)
        # Built before a take closes the handle, so that a failure loses nothing.
        result = build(ref_id, region, layout, decode_details(details), connection, attachment)
        if not direct.run(attachment.finish_import, handle, encoded, take, started_ns):
            del opened, region, result
            raise handle_not_found(ref_id)
        return result


def _check_device(device: object) -> None:
    if device is not None and str(device) not in ("cpu", "cpu:0"):
        raise ZeroCopyUnavailable(f"device: only 'cpu' is available, not {device!r}", "device")


def _arrow() -> Any:
    """Loaded on first use: pyarrow is slow to import."""
    return import_module("bridge.formats.arrow")
