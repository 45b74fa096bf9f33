"""The public client."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Self

import numpy as np

from bridge._native import Region, freeze, now_ns
from bridge.client.allocating import allocating
from bridge.client.connection import Connection
from bridge.client.imports import Import, arrow
from bridge.client.values import Downloads, Getter
from bridge.client.view import View
from bridge.config import Settings
from bridge.descriptor import Labels, make_labels
from bridge.endpoint import Endpoint
from bridge.errors import BadRequest
from bridge.formats import frameworks, tensors, trees
from bridge.formats.numpy_types import Fields
from bridge.formats.sources import OnDevice, array_over
from bridge.gpu import devices
from bridge.ref import Ref, RefLike, id_of
from bridge.wire.messages import Close, Done, GetStats, Stats

_OWNER = "python"


class Client:
    """A connection to a worker, from `bridge.connect`.

    It may be used from any thread, from finalizers, and on both sides of a fork.
    """

    def __init__(self, endpoint: Endpoint, settings: Settings) -> None:
        self._connection = connection = Connection(endpoint, settings)
        self._lane = connection.lane
        self._admit_tensor = partial(connection.admit_copy, "dlpack")
        self._disconnect = weakref.finalize(self, connection.close)
        self._disconnect.atexit = False  # other finalizers may still want to close their handles

    @property
    def endpoint(self) -> str:
        return self._connection.transport.endpoint.url

    def put(
        self,
        value: Any,
        *,
        metadata: Mapping[str, Any] | None = None,
        owner: str = _OWNER,
        ttl_s: float | None = None,
    ) -> Ref:
        """Export a tensor, a table, or nested dicts, lists and tuples of them and of plain values.

        It becomes one handle, with no pickling. Copies what is not in the arena, and all of a tree.
        """
        if type(value) is np.ndarray:
            return self.to_dlpack(value, metadata=metadata, owner=owner, ttl_s=ttl_s)
        label = partial(make_labels, owner, metadata, ttl_s=ttl_s)
        if trees.is_tensor(value):
            return self._export_tensor(value, partial(label, framework=frameworks.of_tensor(value)))
        if frameworks.is_table(value):
            table, origin = frameworks.of_table(value)
            return self._export_table(table, label(None, framework=origin))
        connection = self._connection
        labels, trace = label(None), connection.trace("export")
        downloads = Downloads(connection, trace)
        payload = trees.TreePayload(value, partial(connection.admit_copy, "tree"), downloads)
        return connection.export(payload, labels, trace, reason="tree" if downloads.done else "")

    def get(
        self, ref: RefLike, *, framework: str | Sequence[str] | None = None, take: bool = False
    ) -> Any:
        """Import any handle, with each leaf in the framework that it came from.

        `framework` names another for the tensors ("numpy", "torch", "jax" or "cupy"), for the
        tables ("pyarrow", "pandas" or "polars"), or as a pair for both.
        """
        connection = self._connection
        if framework is None and (array := self._lane.get(ref, bool(take))) is not None:
            return array
        return Import(connection, ref, None, take, convert=Getter(connection, framework)).run()

    def to_dlpack(
        self,
        x: Any,
        *,
        metadata: Mapping[str, Any] | None = None,
        owner: str = _OWNER,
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
        if device is None and dtype is None and shape is None and stream is None and not mutable:
            if metadata is None and ttl_s is None and owner is _OWNER:
                ref = self._lane.export(x, None)
            else:
                ref = self._export_labelled(x, metadata, owner, ttl_s)
            if ref is not None:
                return ref
        label = partial(make_labels, owner, metadata, ttl_s=ttl_s)
        return self._export_tensor(x, label, device, dtype, shape, bool(mutable), stream)

    def to_arrow(
        self,
        x: Any,
        *,
        metadata: Mapping[str, Any] | None = None,
        owner: str = _OWNER,
        ttl_s: float | None = None,
    ) -> Ref:
        """Export anything with the Arrow PyCapsule interface. Copies it into the arena once."""
        return self._export_table(x, make_labels(owner, metadata, None, ttl_s))

    def from_dlpack(self, ref: RefLike, *, take: bool = False, device: Any = None) -> View:
        """Import a tensor. With `take`, also close its handle; of several takers, one succeeds.

        A tensor on a GPU is waited for until its producer's stream has written it. `device` copies
        it elsewhere.
        """
        if device is None and (view := self._lane.open(ref, bool(take), self._connection)):
            return view
        imported: View = Import(self._connection, ref, "dlpack", take, device).run()
        return imported

    def from_arrow(self, ref: RefLike, *, take: bool = False) -> Any:
        """Import a `pyarrow.Table`, or an array if one was exported."""
        return Import(self._connection, ref, "arrow", take).run()

    def empty(
        self, shape: int | Sequence[int], dtype: Any = "float64", *, device: Any = None
    ) -> Any:
        """An uninitialised array in the arena, so that exporting it copies nothing.

        It is NumPy's on the host. On a GPU it is CuPy's, or a writable `View` if CuPy is not
        installed or lacks the dtype.
        """
        if device is None and (array := self._lane.empty(shape, dtype)) is not None:
            return array
        gpu = None if device is None else devices.parse(device)
        layout, resolved = tensors.blank(shape, dtype)
        connection, size_bytes = self._connection, layout.size_bytes
        if gpu:
            from bridge.client.device.exports import empty

            return empty(connection, gpu, layout)
        connection.policy.check_size(size_bytes)
        if direct := connection.direct_for("dlpack"):
            region = direct.borrow("dlpack", size_bytes, False)
        else:
            connection.fall_back(connection.obstacle("dlpack"))
            region = Region.allocate(size_bytes)
        return array_over(layout.shape, resolved, region)

    def allocating(self) -> AbstractContextManager[None]:
        """Inside it, NumPy makes its large arrays in the arena, so exporting them copies nothing.

        It applies to this thread or task. An array for which there is no room is an ordinary one.
        """
        return allocating(self._connection)

    def close(self, ref: RefLike) -> None:
        """Close a handle for everyone. Its views stay valid. An unknown or closed one is fine."""
        if self._lane.close(ref):
            return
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

    def _export_labelled(self, x: Any, metadata: Any, owner: Any, ttl_s: Any) -> Ref | None:
        """Export a plain NumPy array by the native lane, if it can."""
        if type(x) is not np.ndarray:
            return None
        details, encoded, ttl = make_labels(owner, metadata, None, ttl_s)
        return self._lane.export(
            x, (details.owner, details.metadata, encoded, -1.0 if ttl is None else ttl)
        )

    def _export_tensor(
        self,
        x: Any,
        label: Callable[[Fields], Labels],
        device: Any = None,
        dtype: Any = None,
        shape: Any = None,
        mutable: bool = False,
        stream: Any = None,
    ) -> Ref:
        connection = self._connection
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
        if gpu:
            from bridge.client.device.exports import export

            ref = export(connection, payload, gpu, label(payload.fields), trace)
        else:
            ref = connection.export(payload, label(payload.fields), trace, on_gpu is None)
        if not mutable:
            freeze(x, ref.route == "shared")  # so that refilling it fails loudly
        return ref

    def _export_table(self, x: Any, labels: Labels) -> Ref:
        """The labels come checked, since `x` may be a stream that can be read only once."""
        connection, payload_type = self._connection, arrow().ArrowPayload
        trace = connection.trace("export")
        return connection.export(
            payload_type(x, partial(connection.admit_copy, "arrow")), labels, trace
        )
