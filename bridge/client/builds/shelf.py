"""Where the versions of one built value are kept.

The front is the version that `get(name)` or `cache[key]` gives. The others are behind it.
"""

from typing import Any, Protocol

from bridge._native import Progress, Session
from bridge.client.connection import Connection, Live
from bridge.client.decoder import Decoder
from bridge.codecs import registry
from bridge.errors import HandleNotFound
from bridge.tensors.context import Context
from bridge.tensors.payload import Payload
from bridge.wire import messages as m
from bridge.wire.export_options import decode_key
from bridge.wire.manifest import NAMES_CACHE

Version = tuple[str, bytes, bool]  # a handle's id, its encoded details, and if it is persisted
Opened = tuple[Connection, int, Decoder]  # with the number of the cache that has the versions


class Home(Protocol):
    """What has shelves: a client's names, a cache, or a memoized function."""

    @property
    def name(self) -> str:
        """Empty for a client's names."""

    @property
    def is_memoized(self) -> bool: ...

    def current(self) -> Opened: ...

    def encode(self, value: Any, context: Context, progress: Progress) -> Payload: ...

    def check_size(self, payload: Payload) -> None:
        """Raises `TooLarge` for what it could never keep."""


class NamesHome:
    __slots__ = ("_framework", "_live")
    name = ""
    is_memoized = False
    encode = staticmethod(registry.encode)

    def __init__(self, live: Live, framework: object) -> None:
        self._live = live
        self._framework = framework

    def current(self) -> Opened:
        connection = self._live()
        if self._framework is None:
            return connection, NAMES_CACHE, connection.values
        return connection, NAMES_CACHE, connection.decoder_for(self._framework)

    def check_size(self, payload: Payload) -> None:
        pass


class Shelf:
    __slots__ = ("family", "home", "key", "name")

    def __init__(
        self, home: Home, key: bytes, name: str | None = None, family: bytes | None = None
    ) -> None:
        """With a `name`, that has the front. Builds of one `family` explain each other."""
        self.home = home
        self.key = key
        self.name = name
        self.family = family or key

    @property
    def has_front(self) -> bool:
        return self.name is not None or not self.home.is_memoized

    @property
    def label(self) -> str:
        home = self.home
        if home.is_memoized:
            return home.name.partition("/")[2]
        key = str(decode_key(self.key)).lstrip("\0")[:255]
        return f"{home.name}[{key}]" if home.name else key

    def address(self, cache: int) -> m.Shelf:
        has_entry = self.name is None and self.has_front
        number = None if cache == NAMES_CACHE else cache
        return m.Shelf(decode_key(self.key), number, self.name, has_entry)

    def first(self, session: Session, cache: int) -> Version | None:
        """Its front, or if it never has one the likeliest version."""
        if self.name is None:
            return session.describe_entry(cache, self.key)
        try:
            return session.describe_named(self.name)
        except HandleNotFound:
            return None

    def rest(self, session: Session, cache: int) -> list[Version]:
        """It may miss one that is moving to the front."""
        found = session.describe_versions(cache, self.key)
        return [own for number, own in found.items() if number or self.name is not None]

    def ask(self, connection: Connection, cache: int) -> tuple[Version | None, list[Version]]:
        """Its front and the others, as the worker sees them at one moment."""
        listing = connection.transport.ask(m.ListVersions(self.address(cache)), m.VersionListing)
        front = _as_tuple(listing.front) if listing.front else None
        return front, [*map(_as_tuple, listing.behind)]


def _as_tuple(version: m.Version) -> Version:
    return version.ref, version.details, version.persisted
