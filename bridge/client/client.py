"""The public client."""

import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, Self, TypeVar

from bridge._native import Attachment, Region, now_ns
from bridge.client.connection import Connection
from bridge.client.view import View
from bridge.config import Settings
from bridge.descriptor import (
    Details,
    Kind,
    Layout,
    decode_details,
    decode_layout,
    make_labels,
)
from bridge.endpoint import Endpoint
from bridge.errors import BadRequest, handle_not_found, invalid_kind
from bridge.formats import tensors
from bridge.formats.sources import OnDevice, array_over
from bridge.gpu import devices
from bridge.ref import Ref, RefLike, id_of
from bridge.trace import Trace
from bridge.wire.messages import Close, Done, GetStats, Stats

if TYPE_CHECKING:
    from bridge.client.device.imports import Importer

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
        device: Any = None,
        dtype: Any = None,
        shape: int | Sequence[int] | None = None,
        mutable: bool = False,
        stream: Any = None,
    ) -> Ref:
        """Export a tensor or a buffer. Copies it into the arena unless it is already there.

        `dtype` says how to read raw bytes, and `shape` reshapes. With `mutable`, importers may
        write to the handle's memory, and see each other's writes. `device` is where the handle
        goes, by default where `x` is. An export from a GPU is queued on `stream`, by default its
        framework's current one, and returns at once.
        """
        connection, mutable = self._connection, bool(mutable)
        trace = connection.trace("export")
        gpu = None if device is None else devices.parse(device)
        payload: Any
        try:
            payload = tensors.TensorPayload(x, dtype, shape, mutable, self._admit_tensor)
            on_gpu = None
        except OnDevice as found:
            on_gpu = found.tensor
        if on_gpu is not None:
            from bridge.client.device.source import DeviceSource

            timeout_s = connection.copy_timeout_s
            payload = DeviceSource(on_gpu, stream, dtype, shape, mutable, trace, timeout_s)
            gpu = payload.gpu if device is None else gpu
        elif stream is not None:
            raise BadRequest(f"stream: only a tensor on a GPU takes one, got {stream!r}")
        labels = make_labels(owner, metadata, payload.fields, ttl_s)
        if gpu:
            from bridge.client.device.exports import export

            ref = export(connection, payload, gpu, labels, trace)
        else:
            ref = connection.export(payload, labels, trace, on_gpu is None)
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
        trace = self._connection.trace("export")
        # Before reading `x`, which may be a stream that can be read only once.
        labels = make_labels(owner, metadata, None, ttl_s)
        payload = arrow.ArrowPayload(x, partial(self._connection.admit_copy, "arrow"))
        return self._connection.export(payload, labels, trace)

    def from_dlpack(self, ref: RefLike, *, take: bool = False, device: Any = None) -> View:
        """Import a tensor. With `take`, also close its handle; of several takers, one succeeds.

        A tensor on a GPU is waited for until its producer's stream has written it. `device` copies
        it elsewhere.
        """
        return self._import(ref, "dlpack", take, device, View)

    def from_arrow(self, ref: RefLike, *, take: bool = False) -> Any:
        """Import a `pyarrow.Table`, or an array if one was exported."""
        read = _arrow().read
        return self._import(
            ref, "arrow", take, None, lambda _, region, layout, *__: read(region, layout)
        )

    def empty(
        self, shape: int | Sequence[int], dtype: Any = "float64", *, device: Any = None
    ) -> Any:
        """An uninitialised array in the arena, so that exporting it copies nothing.

        It is NumPy's on the host. On a GPU it is CuPy's, or a writable `View` if CuPy is not
        installed or lacks the dtype.
        """
        gpu = None if device is None else devices.parse(device)
        layout, resolved = tensors.blank(shape, dtype)
        connection, size_bytes = self._connection, layout.size_bytes
        if gpu:
            from bridge.client.device.exports import empty

            return empty(connection, gpu, layout)
        connection.policy.check_size(size_bytes)
        if direct := connection.direct_for("dlpack"):
            region, _ = direct.borrow("dlpack", size_bytes, False, 1)
        else:
            connection.fall_back(connection.obstacle("dlpack"))
            region = Region.allocate(size_bytes)
        return array_over(layout.shape, resolved, region)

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

    def _import(self, ref: RefLike, kind: Kind, take: bool, device: Any, build: _Build[T]) -> T:
        connection, ref_id, take = self._connection, id_of(ref), bool(take)
        trace = connection.trace("import")
        mover: Any = None if device is None else _importer(connection, ref_id, device, trace)
        direct = connection.direct_for(kind)
        if direct is None:
            connection.fall_back(reason := connection.obstacle(kind))
            copy, layout, labels = connection.inline.open(ref_id, kind, take, trace, reason)
            result = build(ref_id, copy, layout, labels, connection, None)
            if mover or layout.uuid:
                mover = mover or _importer(connection, ref_id, None, trace)
                result = mover.inline(result, layout, take)
            return result
        attachment, handle = direct.attachment, connection.ids.parse(ref_id)
        if (opened := direct.run(attachment.open, handle)) is None:
            raise handle_not_found(ref_id)
        source, encoded, details = opened
        try:
            if (layout := decode_layout(encoded)).kind != kind:
                raise invalid_kind(ref_id, layout.kind)
            # Built before a take closes the handle, so that a failure loses nothing.
            if mover or layout.uuid or not isinstance(source, Region):
                mover = mover or _importer(connection, ref_id, None, trace)
                result, reason = mover.attached(direct, source, layout, decode_details(details))
            else:
                span, reason = trace.sink and trace.start(), ""
                result = build(
                    ref_id, source, layout, decode_details(details), connection, attachment
                )
                if span:
                    trace.end(span, layout.size_bytes)
            noted = (trace.started_ns, trace.id, reason)
            if not direct.run(attachment.finish_import, handle, encoded, take, *noted):
                del result
                raise handle_not_found(ref_id)
            return result
        except BaseException as error:
            del opened, source
            _unpin(error)
            raise


def _unpin(error: BaseException) -> None:
    """A traceback's frames would keep their blocks pinned for as long as the error is kept."""
    traceback.clear_frames(error.__traceback__)


def _importer(connection: Connection, ref_id: str, device: Any, trace: Trace) -> "Importer":
    from bridge.client.device.imports import Importer

    return Importer(connection, ref_id, device, trace)


def _arrow() -> Any:
    """Loaded on first use: pyarrow is slow to import."""
    return import_module("bridge.formats.arrow")
