"""The public client."""

import weakref
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from numbers import Integral
from typing import Any, Self

from numpy import ndarray

from bridge._native import Progress
from bridge.client.allocating import allocating
from bridge.client.channel import Channel
from bridge.client.connection import Connection
from bridge.client.decoder import Decoder
from bridge.client.view import View
from bridge.codecs import registry, table, tensor
from bridge.common.config import Settings
from bridge.common.endpoint import Address
from bridge.common.waiting import DEFAULT, limit_of, or_none, until
from bridge.errors import BadRequest, NameTimeout, UnsupportedType
from bridge.gpu import api as gpu_api
from bridge.ref import Ref, RefLike, check_name, id_of
from bridge.tensors.shapes import blank
from bridge.wire import messages as m
from bridge.wire.export_options import DEFAULT_OWNER, PLAIN_OPTIONS, make_options
from bridge.wire.limits import MAX_DEPTH
from bridge.wire.messages import GetStats, Open, Overflow, Stats

_encode_array = tensor.encoder_for().encode


class Client:
    """A connection to a worker, from `bridge.connect`.

    It may be used from any thread, from finalizers, and on both sides of a fork.
    """

    def __init__(self, endpoint: Address, settings: Settings) -> None:
        self._connection = connection = Connection(endpoint, settings)
        self._values = connection.decoder_for(None)
        self._views = Decoder(connection.context, View, "dlpack")
        self._tables = Decoder(connection.context, table.decode_arrow, "arrow")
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
        owner: str = DEFAULT_OWNER,
        name: str | None = None,
        ttl_s: float | None = None,
        share: bool = False,
        mutable: bool = False,
        timeout_s: float | None = DEFAULT,
    ) -> Ref:
        """Export a value as one handle, so that `get` gives it back equal in type and value.

        Copies what is not in the arena, and all of a tree unless `share` is set. With `mutable`,
        readers may write to its tensors, and see each other's writes.
        With a `name`, it takes the place of the handle that has that name, which is closed.
        `timeout_s` is how long it may wait for room, as in every export.
        """
        is_plain = metadata is None and name is None and ttl_s is None and owner is DEFAULT_OWNER
        options = PLAIN_OPTIONS if is_plain else make_options(owner, metadata, name, ttl_s)
        encode: registry.Encode = registry.encode
        if share or mutable:
            encode = partial(registry.encode_sharing, bool(share), bool(mutable))
        ref: Ref = self._connection.export(encode, value, options, timeout_s)
        return ref

    def get(
        self, ref: RefLike, *, framework: str | Sequence[str] | None = None, take: bool = False
    ) -> Any:
        """Import any handle, with each leaf in the framework that it came from.

        `framework` names another for the tensors ("numpy", "torch", "jax" or "cupy"), for the
        tables ("pyarrow", "pandas" or "polars"), or as a pair for both.
        """
        decoder = self._values if framework is None else self._connection.decoder_for(framework)
        return self._connection.backend.load(ref, take, decoder)

    def to_dlpack(
        self,
        x: Any,
        *,
        metadata: Mapping[str, Any] | None = None,
        owner: str = DEFAULT_OWNER,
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
        is_plain = metadata is None and name is None and ttl_s is None and owner is DEFAULT_OWNER
        options = PLAIN_OPTIONS if is_plain else make_options(owner, metadata, name, ttl_s)
        if type(x) is ndarray and device is dtype is shape is stream is None and not mutable:
            encode: registry.Encode = _encode_array
        else:
            arguments = tensor.Arguments(dtype, shape, bool(mutable), device, stream)
            encode = partial(tensor.encode, arguments=arguments)
        ref: Ref = self._connection.export(encode, x, options, timeout_s)
        return ref

    def to_arrow(
        self,
        x: Any,
        *,
        metadata: Mapping[str, Any] | None = None,
        owner: str = DEFAULT_OWNER,
        name: str | None = None,
        ttl_s: float | None = None,
        timeout_s: float | None = DEFAULT,
    ) -> Ref:
        """Export anything with the Arrow PyCapsule interface. Copies it into the arena once."""
        options = make_options(owner, metadata, name, ttl_s)  # first, since a stream is read once
        ref: Ref = self._connection.export(table.encode_arrow, x, options, timeout_s)
        return ref

    def from_dlpack(self, ref: RefLike, *, take: bool = False, device: Any = None) -> View:
        """Import a tensor. With `take`, also close its handle; of several takers, one succeeds.

        A tensor on a GPU is waited for until its producer's stream has written it. `device` copies
        it elsewhere.
        """
        connection = self._connection
        decoder = (
            self._views if device is None else Decoder(connection.context, View, "dlpack", device)
        )
        view: View = connection.backend.load(ref, take, decoder)
        return view

    def from_arrow(self, ref: RefLike, *, take: bool = False) -> Any:
        """Import a `pyarrow.Table`, or an array if one was exported."""
        return self._connection.backend.load(ref, take, self._tables)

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
        connection = self._connection
        progress = Progress(
            connection.limit_s if timeout_s is DEFAULT else limit_of(timeout_s, None)
        )
        gpu = None if device is None else gpu_api.parse_device(device)
        layout, reader = blank(shape, dtype)
        try:
            if gpu is None:
                return connection.backend.allocate(reader, progress)
            view = View(gpu_api.empty(connection.context, gpu, layout, progress))
        except BaseException:
            connection.undo(progress)
            raise
        with suppress(UnsupportedType):
            return view.cupy()
        return view

    def allocating(self) -> AbstractContextManager[None]:
        """Inside it, NumPy makes its large arrays in the arena, so exporting them copies nothing.

        It applies to this thread or task. An array for which there is no room is an ordinary one.
        """
        return allocating(self._connection)

    def close(self, ref: RefLike) -> None:
        """Close a handle for everyone. Its views stay valid. An unknown or closed one is fine."""
        self._connection.backend.close(ref)

    def lookup(
        self, name: str, *, newer_than: RefLike | None = None, timeout_s: float | None = DEFAULT
    ) -> Ref:
        """The handle that has this name. Sleeps until there is one, other than `newer_than`.

        To read it, import the name rather than the ref, which the next version will close.
        """
        connection, limit_s = self._connection, self._connection.limit_of(timeout_s)
        name, old = check_name(name, "name"), "" if newer_than is None else id_of(newer_than)

        def attempt(wait_s: float) -> m.Found | None:
            return or_none(connection.transport.ask, m.Lookup(name, old, wait_s), m.Found)

        if found := until(limit_s, connection.slice_s, attempt):
            return found.ref
        raise NameTimeout(
            f"no {'newer ' * bool(old)}handle got the name {name!r} within {limit_s:g} s"
        )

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
        return self._connection.transport.ask(GetStats(), Stats)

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
