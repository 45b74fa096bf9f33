"""A mapping that all of a worker's clients share, and whose entries may be evicted."""

import hashlib
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import suppress
from typing import Any

from bridge._native import Progress, block_bytes
from bridge.client.building import BUILD_WAIT_S, check_build
from bridge.client.connection import Connection, Live
from bridge.client.locks import Lock
from bridge.codecs import registry
from bridge.common.sizes import exact_size
from bridge.common.waiting import limit_of
from bridge.errors import CapacityExceeded, HandleNotFound, TooLarge
from bridge.tensors.context import Context
from bridge.tensors.payload import Payload
from bridge.wire import messages as m
from bridge.wire.export_options import PLAIN_OPTIONS, Key, encode_key


class _Absent:
    def __repr__(self) -> str:
        return "<no default>"


_ABSENT: Any = _Absent()


class Cache(MutableMapping[Key, Any]):
    """From `Client.cache`. Its keys are strings or integers, and its values any that `put` takes.

    The entries that were used longest ago are evicted to keep it within `max_bytes`, and whenever
    another export needs their room. Values that have been got stay valid.
    """

    def __init__(self, live: Live, name: str, max_bytes: int | None, framework: object) -> None:
        self._live, self._request, self._framework = live, (name, max_bytes), framework
        self._open(live())

    @property
    def name(self) -> str:
        return self._request[0]

    def get(self, key: Key, default: Any = None) -> Any:
        return self._load(encode_key(key), True, default)

    def __getitem__(self, key: Key) -> Any:
        if (value := self._load(encode_key(key), True, _ABSENT)) is _ABSENT:
            raise KeyError(key)
        return value

    def __setitem__(self, key: Key, value: Any) -> None:
        """It never waits for other clients to make room."""
        connection, number, _ = self._current()
        connection.export(self._encode, value, PLAIN_OPTIONS.for_cache(number, encode_key(key)), 0)

    def __delitem__(self, key: Key) -> None:
        connection, number, _ = self._current()
        if not connection.backend.erase_cached(number, encode_key(key)):
            raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        connection, number, _ = self._current()
        return bool(connection.backend.find_cached(number, encode_key(key), False))

    def __iter__(self) -> Iterator[Key]:
        """Over the keys that it has now, in no order."""
        (connection, number, _), keys, cursor = self._current(), list[Key](), 0
        while True:
            page = connection.transport.ask(m.ListKeys(number, cursor), m.KeyListing)
            keys += page.keys
            if not (cursor := page.cursor):
                return iter(dict.fromkeys(keys))

    def __len__(self) -> int:
        return self.stats().entries

    def get_or_put(
        self, key: Key, build: Callable[[], Any], *, timeout_s: float | None = BUILD_WAIT_S
    ) -> Any:
        """The entry, which one of all those who ask for it at once makes with `build()`.

        A value for which there is no room is returned without being cached.
        """
        if (value := self._load(encoded := encode_key(key), True, _ABSENT)) is not _ABSENT:
            return value
        check_build(build)
        name = f"{self.name[:100]}[{str(key)[:100]}] {hashlib.sha256(encoded).hexdigest()[:16]}"
        scope, limit_s = f"cache {self._current()[1]}", limit_of(timeout_s, None)
        with Lock(self._live, scope, name, limit_s, may_lapse=True):
            if (value := self._load(encoded, False, _ABSENT)) is not _ABSENT:
                return value
            value = build()
            with suppress(CapacityExceeded, TooLarge):
                self[key] = value
            return self._load(encoded, False, value)

    def pop(self, key: Key, default: Any = _ABSENT) -> Any:
        value = self[key] if default is _ABSENT else self.get(key, default)
        with suppress(KeyError):
            del self[key]
        return value

    def clear(self) -> None:
        for key in self:
            with suppress(KeyError):
                del self[key]

    def stats(self) -> m.CacheStats:
        """The totals over all processes."""
        stats = self._current()[0].transport.ask(m.OpenCache(self.name), m.CacheStats)
        self._max_bytes = stats.max_bytes
        return stats

    def __repr__(self) -> str:
        return f"<bridge.Cache name={self.name!r}>"

    def _open(self, connection: Connection) -> None:
        decoder = connection.decoder_for(self._framework)
        stats = connection.transport.ask(m.OpenCache(*self._request), m.CacheStats)
        self._opened, self._max_bytes = (connection, stats.cache, decoder), stats.max_bytes

    def _current(self) -> tuple[Connection, int, Any]:
        """After a restart of the service, the cache is made again."""
        if not self._opened[0].is_up():
            self._open(self._live())
        return self._opened

    def _load(self, key: bytes, is_use: bool, default: Any) -> Any:
        connection, number, decoder = self._current()
        backend = connection.backend
        while ref_id := backend.find_cached(number, key, is_use):
            try:
                return backend.load(ref_id, False, decoder)
            except HandleNotFound:  # it has just been replaced or evicted
                if backend.find_cached(number, key, is_use := False) == ref_id:
                    raise
        return default

    def _encode(self, value: Any, context: Context, progress: Progress) -> Payload:
        payload = registry.encode(value, context, progress)
        size_bytes = block_bytes(payload.layout.size_bytes)
        if size_bytes > self._max_bytes and size_bytes > self.stats().max_bytes:
            raise TooLarge(
                f"the value takes {exact_size(size_bytes)}, and the max_bytes of cache "
                f"{self.name!r} is {exact_size(self._max_bytes)}"
            )
        return payload
