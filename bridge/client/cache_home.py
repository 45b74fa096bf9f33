"""One of the worker's caches, as a client keeps it open across restarts of the service."""

from collections.abc import Callable, Iterator
from typing import Any

from bridge._native import Progress, block_bytes
from bridge.client.builds.shelf import Opened
from bridge.client.connection import Connection, Live
from bridge.client.decoder import Decoder
from bridge.codecs import registry
from bridge.common.config import parse_bytes
from bridge.common.sizes import exact_size
from bridge.errors import BadRequest, TooLarge
from bridge.tensors.context import Context
from bridge.tensors.payload import Payload
from bridge.wire import messages as m
from bridge.wire.export_options import encode_key


def check_max_bytes(max_bytes: int | str | None) -> int | None:
    try:
        return None if max_bytes is None else parse_bytes(max_bytes)
    except ValueError as error:
        raise BadRequest(f"max_bytes: expected {error}, got {max_bytes!r}") from None


class CacheHome:
    is_memoized = False

    def __init__(
        self, live: Live, request: m.OpenCache, decoder_of: Callable[[Connection], Decoder]
    ) -> None:
        self.name = request.name
        self.live = live
        self._request = request
        self._decoder_of = decoder_of
        self._open()

    def current(self) -> Opened:
        """After a restart of the service, the cache is made again."""
        if not self._opened[0].is_up():
            self._open()
        return self._opened

    def stats(self) -> m.CacheStats:
        stats = self.current()[0].transport.ask(m.OpenCache(self.name), m.CacheStats)
        self._max_bytes = stats.max_bytes
        return stats

    def pages_of_keys(self, with_versions: bool = False) -> Iterator[list[str | int]]:
        connection, number, _ = self.current()
        cursor = 0
        while True:
            page = connection.transport.ask(m.ListKeys(number, cursor, with_versions), m.KeyListing)
            yield page.keys
            cursor = page.cursor
            if not cursor:
                return

    def clear(self) -> None:
        connection, number, _ = self.current()
        for page in self.pages_of_keys(with_versions=True):
            for key in page:
                connection.backend.erase_cached(number, encode_key(key))

    def encode(self, value: Any, context: Context, progress: Progress) -> Payload:
        return registry.encode(value, context, progress)

    def check_size(self, payload: Payload) -> None:
        size_bytes = block_bytes(payload.layout.size_bytes)
        if size_bytes > self._max_bytes and size_bytes > self.stats().max_bytes:
            raise TooLarge(
                f"the value takes {exact_size(size_bytes)}, and the max_bytes of cache "
                f"{self.name!r} is {exact_size(self._max_bytes)}"
            )

    def _open(self) -> None:
        connection = self.live()
        decoder = self._decoder_of(connection)
        request = m.OpenCache(self.name, self._request.max_bytes, self._request.ttl_s)
        stats = connection.transport.ask(request, m.CacheStats)
        self._max_bytes = stats.max_bytes
        self._opened: Opened = connection, stats.cache, decoder
