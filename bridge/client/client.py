"""The public client."""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from numbers import Integral
from typing import Any, Self

from numpy import ndarray

from bridge._native import FOR_NAME, Progress
from bridge.client.allocating import allocating
from bridge.client.builds import reuse
from bridge.client.builds.rules import BUILD_WAIT_S, Names, Version, make_rules
from bridge.client.builds.shelf import NamesHome
from bridge.client.cache import Cache
from bridge.client.cache_home import check_max_bytes
from bridge.client.channel import Channel
from bridge.client.connection import Connection
from bridge.client.decoder import Decoder
from bridge.client.locks import Lock
from bridge.client.table_waits import TableWaits
from bridge.client.view import View
from bridge.codecs import registry, table, tensor
from bridge.codecs.converters.chunks import Chunked, record_handle
from bridge.codecs.copies.footprint import Footprint
from bridge.common.config import Settings
from bridge.common.cooperative import offloaded
from bridge.common.endpoint import Address
from bridge.common.waiting import DEFAULT, in_turn, limit_of, or_none, until
from bridge.errors import BadRequest, NameTimeout, UnsupportedType
from bridge.gpu import api as gpu_api
from bridge.ref import Ref, RefLike, check_handle_name, check_name, id_of, name_hash, own
from bridge.tensors.shapes import blank
from bridge.wire import listings
from bridge.wire import messages as m
from bridge.wire.export_options import (
    DEFAULT_OWNER,
    PLAIN_OPTIONS,
    check_data_dir,
    check_ttl,
    make_options,
)
from bridge.wire.limits import MAX_DEPTH, MAX_SENDERS, MAX_TRIES
from bridge.wire.messages import GetStats, Open, Overflow, Stats

_encode_array = tensor.encoder_for().encode
_COUNTS = {"depth": MAX_DEPTH, "senders": MAX_SENDERS, "max_tries": MAX_TRIES}


def _count(value: object, option: str, most: int) -> int | None:
    if value is None:
        return None
    if not (isinstance(value, Integral) and 0 < int(value) <= most):
        raise BadRequest(f"{option}: expected 1 to {most}, got {value!r}")
    return int(value)


class Client:
    """A connection to a worker, from `bridge.connect`.

    It may be used from any thread, from finalizers, and on both sides of a fork. If the service
    is restarted, its next call connects to the new one.
    """

    def __init__(self, endpoint: Address, settings: Settings) -> None:
        self._use(Connection(endpoint, settings))

    def _use(self, connection: Connection) -> None:
        self._connection = connection
        self._disconnect = weakref.finalize(self, connection.close)
        self._disconnect.atexit = False  # other finalizers may still want to close their handles

    def _live(self) -> Connection:
        if (connection := self._connection).is_up():
            return connection
        ended, successor = self._disconnect, connection.successor()
        if ended.detach():
            self._use(successor)
        return successor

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
        persist: bool | None = None,
        timeout_s: float | None = DEFAULT,
    ) -> Ref:
        """Export a value as one handle, so that `get` gives it back equal in type and value.

        Copies what is not in the arena, and all of a tree unless `share` is set. With `mutable`,
        readers may write to its tensors, and see each other's writes.
        With a `name`, it takes the place of the handle that has that name, which is closed.
        With `persist` too, it returns once the value is on disk, where it outlasts the service.
        A name that is persisted stays so, unless `persist` is False.
        With no name or `ttl_s`, the handle is freed if its ref is dropped without being handed on.
        `timeout_s` is how long it may wait for room, as in every export.
        """
        is_plain = metadata is None and name is None and ttl_s is None and owner is DEFAULT_OWNER
        options = (
            PLAIN_OPTIONS
            if is_plain and not persist
            else make_options(owner, metadata, name, ttl_s, persist=persist)
        )
        connection = self._live()
        if persist:
            check_data_dir(connection.welcome.has_data_dir)
            if mutable:
                raise BadRequest("persist: writes to a mutable value would not reach the disk")
        encode: registry.Encode = registry.encode
        if share or mutable:
            encode = partial(registry.encode_sharing, bool(share), bool(mutable))
        ref: Ref = connection.export(encode, value, options, timeout_s)
        if name is None and ttl_s is None:
            try:
                own(ref, connection.free_unreferenced)
            except BaseException:  # an interrupt
                connection.free_unreferenced(id_of(ref))
                raise
        return ref

    def get(
        self, ref: RefLike, *, framework: str | Sequence[str] | None = None, take: bool = False
    ) -> Any:
        """Import any handle, with each leaf in the framework that it came from.

        `framework` names another for the tensors ("numpy", "torch", "jax" or "cupy"), for the
        tables ("pyarrow", "pandas" or "polars"), or as a pair for both.
        """
        connection = self._live()
        decoder = connection.values if framework is None else connection.decoder_for(framework)
        value = connection.backend.load(ref, take, decoder)
        if isinstance(value, Chunked) and type(ref) is Ref:
            record_handle(value, ref)
        return value

    def footprint(self, ref: RefLike) -> Footprint:
        """How much of a value readers share, and how much `get` copies into each of them.

        It opens the value and drops it again, so it takes as long as `get`, and raises what that
        does. But it gives no warning of what is copied, and `strict` does not refuse that.
        """
        connection = self._live()
        decoder = Decoder(connection.context, registry.footprint)
        footprint: Footprint = connection.backend.load(ref, False, decoder)
        return footprint

    def get_or_put(
        self,
        name: str,
        build: Callable[[], Any],
        *,
        version: Version | None = None,
        depends_on: object = None,
        ignore: Names | None = None,
        ttl_s: float | None = None,
        persist: bool | None = None,
        framework: str | Sequence[str] | None = None,
        timeout_s: float | None = BUILD_WAIT_S,
    ) -> Any:
        """The value that was put under this name, or else that of `build()`, which gets the name.

        A value that was built is reused only if `build` would make the same again. `version`,
        `depends_on`, `ignore` and `ttl_s` are as for `bridge.memoize`.
        Of all who call it at once, one builds and the others wait, each for at most `timeout_s`.
        If the builder fails or dies, the next one builds.
        """
        name = check_handle_name(name)
        rules = make_rules(version, depends_on, ignore, ttl_s, persist)
        home = NamesHome(self._live, framework)
        return reuse.get_or_put(home, name, build, rules, timeout_s)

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
        ref: Ref = self._live().export(encode, x, options, timeout_s)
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
        ref: Ref = self._live().export(table.encode_arrow, x, options, timeout_s)
        return ref

    def from_dlpack(self, ref: RefLike, *, take: bool = False, device: Any = None) -> View:
        """Import a tensor. With `take`, also close its handle; of several takers, one succeeds.

        A tensor on a GPU is waited for until its producer's stream has written it. `device` copies
        it elsewhere.
        """
        connection = self._live()
        decoder = (
            connection.views
            if device is None
            else Decoder(connection.context, View, "dlpack", device)
        )
        view: View = connection.backend.load(ref, take, decoder)
        view._given = ref
        return view

    def from_arrow(self, ref: RefLike, *, take: bool = False) -> Any:
        """Import a `pyarrow.Table`, or an array if one was exported."""
        connection = self._live()
        return connection.backend.load(ref, take, connection.tables)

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
        connection = self._live()
        progress = Progress(
            connection.limit_s if timeout_s is DEFAULT else limit_of(timeout_s, None)
        )
        gpu = None if device is None else gpu_api.parse_device(device)
        layout, reader = blank(shape, dtype)
        try:
            if gpu is None:
                return connection.backend.allocate(reader, progress)
            view = View(
                offloaded(partial(gpu_api.empty, connection.context, gpu, layout, progress))
            )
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
        return allocating(self._live())

    def close(self, ref: RefLike) -> None:
        """Close a handle for everyone. Its views stay valid. An unknown or closed one is fine."""
        self._live().backend.close(ref)

    def lookup(
        self, name: str, *, newer_than: RefLike | None = None, timeout_s: float | None = DEFAULT
    ) -> Ref:
        """The handle that has this name. Sleeps until there is one, other than `newer_than`.

        To read it, import the name rather than the ref, which the next version will close.
        """
        connection, limit_s = self._live(), self._connection.limit_of(timeout_s)
        name, old = check_name(name, "name"), "" if newer_than is None else id_of(newer_than)

        def attempt(wait_s: float) -> m.Found | None:
            return or_none(connection.transport.ask, m.Lookup(name, old, wait_s), m.Found)

        def attempt_on_loop(waits: TableWaits, wait_s: float) -> m.Found | None:
            change = waits.prepare(FOR_NAME, name_hash(name))
            if (found := attempt(0)) is None:
                waits.wait(change, wait_s)
            return found

        if limit_s and (waits := connection.table_waits()):
            found = until(limit_s, math.inf, attempt_on_loop, waits)
        else:
            found = in_turn((connection, name, old), limit_s, connection.slice_s, attempt)
        if found:
            return found.ref
        raise NameTimeout(
            f"no {'newer ' * bool(old)}handle got the name {name!r} within {limit_s:g} s"
        )

    def names(self, prefix: str = "") -> list[str]:
        """The names of open handles that begin with the prefix, in order."""
        prefix = "" if prefix == "" else check_name(prefix, "prefix")
        return listings.all_names(self._live().transport, prefix)

    def lock(self, name: str, *, timeout_s: float | None = DEFAULT) -> Lock:
        """A lock among all processes and threads, for a `with` block. They get it in turn.

        It is released if its holder dies. Its name has nothing to do with those of handles.
        """
        limit_s = self._connection.limit_of(timeout_s)
        return Lock(self._live, check_name(name, "name"), limit_s)

    def cache(
        self,
        name: str,
        *,
        max_bytes: int | str | None = None,
        ttl_s: float | None = None,
        framework: str | Sequence[str] | None = None,
    ) -> Cache:
        """Open a cache, which is made if it does not exist.

        An entry lasts for `ttl_s` from when it was set. That and `max_bytes` take the place of any
        limits that the cache had. `framework` is as for `get`.
        """
        request = m.OpenCache(check_name(name, "name"), check_max_bytes(max_bytes))
        request.ttl_s = None if ttl_s is None else check_ttl(ttl_s)
        return Cache(self._live, request, framework)

    def channel(
        self,
        name: str,
        *,
        depth: int | None = None,
        overflow: Overflow | None = None,
        group: str | None = None,
        framework: str | Sequence[str] | None = None,
        durable: bool = False,
        senders: int | None = None,
        max_tries: int | None = None,
    ) -> Channel:
        """Open a channel, which is made if it does not exist.

        It holds `depth` items, and then `overflow` is to "block" senders or to "drop_oldest". Each
        `group` gets every item, and these two options are then the group's own. Options that are
        left out are the existing ones. `framework` is as for `get`.

        A `durable` group keeps its items while it has no receiver. A claimed item is set aside
        after `max_tries`. The channel ends once `senders` of its users have called `finish`.
        """
        counts = depth, senders, max_tries
        depth, senders, max_tries = map(_count, counts, _COUNTS.keys(), _COUNTS.values())
        if overflow not in (None, "block", "drop_oldest"):
            raise BadRequest(f"overflow: expected 'block' or 'drop_oldest', got {overflow!r}")
        group = None if group is None else check_name(group, "group")
        request = Open(
            check_name(name, "name"), group, depth, overflow, bool(durable), senders, max_tries
        )
        return Channel(self, self._live(), request, framework)

    def stats(self) -> Stats:
        return self._live().transport.ask(GetStats(), Stats)

    def disconnect(self) -> None:
        """End this client's calls. Its views stay valid, and so do its handles."""
        self._disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.disconnect()

    def __repr__(self) -> str:
        return f"<bridge.Client endpoint={self.endpoint!r}>"

    def __reduce__(self) -> Any:
        raise TypeError("a Client cannot be pickled: send client.endpoint, and connect there")
