"""The public client."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from numbers import Integral
from typing import Any, Self

import numpy as np

from bridge._native import Region
from bridge.client import names
from bridge.client.allocating import allocating
from bridge.client.channel import Channel
from bridge.client.connection import Connection
from bridge.client.exports import export_table, export_tensor, export_value
from bridge.client.imports import Import
from bridge.client.pending import Outgoing
from bridge.client.values import Getter
from bridge.client.view import View
from bridge.client.waiting import DEFAULT, limit_of
from bridge.config import Settings
from bridge.descriptor import make_labels
from bridge.endpoint import Address
from bridge.errors import BadRequest
from bridge.formats import tensors
from bridge.formats.sources import array_over
from bridge.gpu import devices
from bridge.ref import Ref, RefLike, check_name, id_of
from bridge.wire.messages import MAX_DEPTH, GetStats, Open, Overflow, Stats

_OWNER = "python"


class Client:
    """A connection to a worker, from `bridge.connect`.

    It may be used from any thread, from finalizers, and on both sides of a fork.
    """

    def __init__(self, endpoint: Address, settings: Settings) -> None:
        self._connection = connection = Connection(endpoint, settings)
        self._lane = connection.lane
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
        name: str | None = None,
        ttl_s: float | None = None,
        timeout_s: float | None = DEFAULT,
    ) -> Ref:
        """Export a tensor, a table, or nested dicts, lists and tuples of them and of plain values.

        It becomes one handle, with no pickling. Copies what is not in the arena, and all of a tree.
        With a `name`, it takes the place of the handle that has that name, which is closed.
        `timeout_s` is how long it may wait for room, as in every export.
        """
        if type(value) is np.ndarray:
            return self.to_dlpack(
                value, metadata=metadata, owner=owner, name=name, ttl_s=ttl_s, timeout_s=timeout_s
            )
        label = partial(make_labels, owner, metadata, ttl_s=ttl_s, name=name)
        return self._export(partial(export_value, self._connection, value, label), name, timeout_s)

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
        name: str | None = None,
        ttl_s: float | None = None,
        device: Any = None,
        dtype: Any = None,
        shape: int | Sequence[int] | None = None,
        mutable: bool = False,
        stream: Any = None,
        timeout_s: float | None = DEFAULT,
    ) -> Ref:
        """Export a tensor or a buffer. Copies it into the arena unless it is already there.

        `dtype` says how to read raw bytes, and `shape` reshapes. With `mutable`, importers may
        write to the handle's memory, and see each other's writes. `device` is where the handle
        goes, by default where `x` is. An export from a GPU is queued on `stream`, by default its
        framework's current one, and returns at once.
        """
        if device is dtype is shape is stream is name is None and not mutable:
            if timeout_s is not DEFAULT:
                limit_of(timeout_s, None)  # a bad one is refused even where there is no wait
            made: list[int] = []
            try:
                if metadata is None and ttl_s is None and owner is _OWNER:
                    ref = self._lane.export(x, None, made)
                else:
                    ref = self._export_labelled(x, metadata, owner, ttl_s, made)
                if ref is not None:
                    return ref
            except BaseException:
                for handle in made:
                    self._connection.discard(self._connection.ids.format(handle))
                raise
        label = partial(make_labels, owner, metadata, ttl_s=ttl_s, name=name)
        options = {"device": device, "dtype": dtype, "shape": shape, "stream": stream}
        export = partial(
            export_tensor, self._connection, x, label, mutable=bool(mutable), **options
        )
        return self._export(export, name, timeout_s)

    def to_arrow(
        self,
        x: Any,
        *,
        metadata: Mapping[str, Any] | None = None,
        owner: str = _OWNER,
        name: str | None = None,
        ttl_s: float | None = None,
        timeout_s: float | None = DEFAULT,
    ) -> Ref:
        """Export anything with the Arrow PyCapsule interface. Copies it into the arena once."""
        labels = make_labels(owner, metadata, None, ttl_s, name=name)
        return self._export(partial(export_table, self._connection, x, labels), name, timeout_s)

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
        self,
        shape: int | Sequence[int],
        dtype: Any = "float64",
        *,
        device: Any = None,
        timeout_s: float | None = DEFAULT,
    ) -> Any:
        """An uninitialised array in the arena, so that exporting it copies nothing.

        It is NumPy's on the host. On a GPU it is CuPy's, or a writable `View` if CuPy is not
        installed or lacks the dtype.
        """
        if timeout_s is not DEFAULT:
            limit_of(timeout_s, None)
        if device is None and (array := self._lane.empty(shape, dtype)) is not None:
            return array
        gpu = None if device is None else devices.parse(device)
        layout, resolved = tensors.blank(shape, dtype)
        connection, size_bytes = self._connection, layout.size_bytes
        if gpu:
            from bridge.client.device.exports import empty

            return connection.exporting(partial(empty, connection, gpu, layout), timeout_s)
        connection.policy.check_size(size_bytes)
        if direct := connection.direct_for("dlpack"):
            borrow = partial(direct.borrow, "dlpack", size_bytes, False)
            region = connection.exporting(borrow, timeout_s)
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
        if not self._lane.close(ref):
            self._connection.close_handle(id_of(ref))

    def lookup(
        self, name: str, *, newer_than: RefLike | None = None, timeout_s: float | None = DEFAULT
    ) -> Ref:
        """The handle that has this name. Sleeps until there is one, other than `newer_than`.

        To read it, import the name rather than the ref, which the next version will close.
        """
        limit_s = limit_of(timeout_s, self._connection.transport.timeout_s)
        return names.lookup(self._connection, name, newer_than, limit_s)

    def channel(
        self,
        name: str,
        *,
        depth: int | None = None,
        overflow: Overflow | None = None,
        group: str | None = None,
        framework: str | Sequence[str] | None = None,
    ) -> Channel:
        """Open a channel, which is made if it does not exist.

        It holds `depth` items, and then `overflow` is to "block" senders or to "drop_oldest". Each
        `group` gets every item, and these two options are then the group's own. Options that are
        left out are the existing ones. `framework` is as for `get`.
        """
        if depth is not None and not (isinstance(depth, Integral) and 0 < depth <= MAX_DEPTH):
            raise BadRequest(f"depth: expected 1 to {MAX_DEPTH} items, got {depth!r}")
        if overflow not in (None, "block", "drop_oldest"):
            raise BadRequest(f"overflow: expected 'block' or 'drop_oldest', got {overflow!r}")
        group = None if group is None else check_name(group, "group")
        request = Open(check_name(name, "name"), group, depth and int(depth), overflow)
        return Channel(self, self._connection, request, framework)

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

    def _export_labelled(
        self, x: Any, metadata: Any, owner: Any, ttl_s: Any, made: list[int]
    ) -> Ref | None:
        """Export a plain NumPy array by the native lane, if it can."""
        if type(x) is not np.ndarray:
            return None
        details, encoded, ttl, *_ = make_labels(owner, metadata, None, ttl_s)
        return self._lane.export(
            x, (details.owner, details.metadata, encoded, -1.0 if ttl is None else ttl), made
        )

    def _export(
        self, export: Callable[[Outgoing], Ref], name: str | None, timeout_s: float | None
    ) -> Ref:
        connection = self._connection
        if name is None:
            return connection.exporting(export, timeout_s)
        return connection.exporting(
            lambda out: names.publish(connection, export(out)), timeout_s, True
        )


def connection_of(client: Client) -> Connection:
    """For the parts of this package that are built on a client."""
    return client._connection
