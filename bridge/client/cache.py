"""A mapping that all of a worker's clients share, and whose entries may be evicted."""

from collections.abc import Callable, ItemsView, Iterator, MutableMapping, ValuesView
from contextlib import suppress
from typing import Any

from bridge._native import Progress
from bridge.client.builds import reuse
from bridge.client.builds.rules import BUILD_WAIT_S, Names, Version, make_rules
from bridge.client.builds.shelf import Shelf
from bridge.client.cache_home import CacheHome
from bridge.client.cache_keys import Key, encode_key, from_listing
from bridge.client.connection import Live
from bridge.common.warning import warn
from bridge.errors import HandleNotFound, MissingFramework, UnsupportedType
from bridge.tensors.context import Context
from bridge.tensors.payload import Payload
from bridge.wire import messages as m
from bridge.wire.export_options import ITEM_OPTIONS, PLAIN_OPTIONS, decode_key


class _Absent:
    def __repr__(self) -> str:
        return "<no default>"


_ABSENT: Any = _Absent()


class Cache(MutableMapping[Key, Any]):
    """From `Client.cache`. Its values are any that `put` takes.

    Its keys are strings, integers, bytes, paths and tuples of these. Entries are evicted to keep it
    within `max_bytes`, and whenever their memory is needed. Those that were used longest ago go
    first, unless the keys are read in epochs. Values that have been got stay valid.
    """

    def __init__(self, live: Live, request: m.OpenCache, framework: object) -> None:
        self._framework = framework
        self._home = CacheHome(live, request, lambda connection: connection.decoder_for(framework))
        self._listed: list[str | int] = []  # keys that `popitem` has yet to try

    @property
    def name(self) -> str:
        return self._home.name

    def get(self, key: Key, default: Any = None) -> Any:
        return self._load(encode_key(key), True, default)

    def __getitem__(self, key: Key) -> Any:
        if (value := self._load(encode_key(key), True, _ABSENT)) is _ABSENT:
            raise KeyError(key)
        return value

    def __setitem__(self, key: Key, value: Any) -> None:
        """It never waits for other clients to make room."""
        connection, number, _ = self._home.current()
        connection.export(self._encode, value, PLAIN_OPTIONS.for_cache(number, encode_key(key)), 0)

    def __delitem__(self, key: Key) -> None:
        connection, number, _ = self._home.current()
        if not connection.backend.erase_cached(number, encode_key(key)):
            raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        connection, number, _ = self._home.current()
        return bool(connection.backend.find_cached(number, encode_key(key), False))

    def __iter__(self) -> Iterator[Key]:
        """Over the keys that it has now, in no order."""
        listed = (key for page in self._home.pages_of_keys() for key in page)
        return map(from_listing, dict.fromkeys(listed))

    def __len__(self) -> int:
        return self.stats().entries

    def items(self) -> ItemsView[Key, Any]:
        """A loop over them skips the entries that go meanwhile."""
        return _Items(self)

    def values(self) -> ValuesView[Any]:
        """A loop over them skips the entries that go meanwhile."""
        return _Values(self)

    def get_or_put(
        self,
        key: Key,
        build: Callable[[], Any],
        *,
        version: Version | None = None,
        depends_on: object = None,
        ignore: Names | None = None,
        ttl_s: float | None = None,
        timeout_s: float | None = BUILD_WAIT_S,
    ) -> Any:
        """The entry that was set, or else the value of `build()`, as `Client.get_or_put` gives it.

        A value for which there is no room is returned without being cached.
        """
        rules = make_rules(version, depends_on, ignore, ttl_s, None)
        return reuse.get_or_put(self._home, encode_key(key), build, rules, timeout_s)

    def setdefault(self, key: Key, default: Any = None) -> Any:
        """Of all who call it at once, one sets the entry, and they all get that one."""
        encoded = encode_key(key)
        value = self._load(encoded, True, _ABSENT)
        while value is _ABSENT:
            connection, number, decoder = self._home.current()
            ref_id = connection.export_transient(self._encode, default, ITEM_OPTIONS, 0)
            try:
                value = connection.backend.load(ref_id, False, decoder)
                request = m.SetDefault(number, decode_key(encoded), ref_id)
                outcome = connection.transport.ask(request, m.Defaulted)
            except BaseException:
                connection.backend.discard(connection.context.ids.parse(ref_id))
                raise
            if not outcome.is_own:
                value = self._load(encoded, False, _ABSENT)
        return value

    def pop(self, key: Key, default: Any = _ABSENT) -> Any:
        """Of all who call it at once, one gets the entry.

        With a `default`, it also removes an entry that no longer opens, and warns of that.
        """
        encoded = encode_key(key)
        try:
            value = self._take(encoded)
        except UnsupportedType as error:
            if default is _ABSENT or isinstance(error, MissingFramework):
                raise
            with suppress(KeyError):
                del self[key]
            warn(f"the entry {key!r} was removed without being opened: {error}")
            return default
        if value is _ABSENT and default is _ABSENT:
            raise KeyError(key)
        return default if value is _ABSENT else value

    def popitem(self) -> tuple[Key, Any]:
        """Removes any one entry, which no other caller gets."""
        while True:
            try:
                key = from_listing(self._listed.pop())
            except IndexError:
                page = next(filter(None, self._home.pages_of_keys()), None)
                if page is None:
                    raise KeyError("popitem(): the cache is empty") from None
                self._listed = page
                continue
            if (value := self._take(encode_key(key))) is not _ABSENT:
                return key, value

    def clear(self) -> None:
        self._home.clear()

    def stats(self) -> m.CacheStats:
        """The totals over all processes."""
        return self._home.stats()

    def __repr__(self) -> str:
        return f"<bridge.Cache name={self.name!r}>"

    def _load(self, key: bytes, is_use: bool, default: Any, take: bool = False) -> Any:
        connection, number, decoder = self._home.current()
        backend = connection.backend
        ref_id = backend.find_cached(number, key, is_use)
        while ref_id:
            try:
                return backend.load(ref_id, take, decoder)
            except HandleNotFound:  # it has just been replaced, taken or evicted
                tried, ref_id = ref_id, backend.find_cached(number, key, False)
                if ref_id == tried:
                    raise
        return default

    def _take(self, key: bytes) -> Any:
        """The other versions of a built value go too, so that it is built again."""
        connection, number, _ = self._home.current()
        shelf = Shelf(self._home, key)
        session = connection.context.session
        behind = shelf.rest(session, number) if session else shelf.ask(connection, number)[1]
        value = self._load(key, True, _ABSENT, take=True)
        for ref_id, _, _ in behind:
            connection.backend.close(ref_id)
        return value

    def _encode(self, value: Any, context: Context, progress: Progress) -> Payload:
        payload = self._home.encode(value, context, progress)
        self._home.check_size(payload)
        return payload

    def _entries(self) -> Iterator[tuple[Key, Any]]:
        for key in self:
            if (value := self._load(encode_key(key), False, _ABSENT)) is not _ABSENT:
                yield key, value


class _Items(ItemsView[Key, Any]):
    _mapping: Cache

    def __iter__(self) -> Iterator[tuple[Key, Any]]:
        return self._mapping._entries()


class _Values(ValuesView[Any]):
    _mapping: Cache

    def __iter__(self) -> Iterator[Any]:
        return (value for _, value in self._mapping._entries())

    def __contains__(self, value: object) -> bool:
        return any(own is value or own == value for own in self)
