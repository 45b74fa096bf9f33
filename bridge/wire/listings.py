"""Asks a worker what it holds. One of an earlier release has nothing of what it does not know."""

from collections.abc import Iterator
from typing import TypeVar

from bridge.errors import BadRequest
from bridge.wire import messages as m
from bridge.wire.transport import Transport

T = TypeVar("T")


def all_entries(transport: Transport) -> Iterator[m.Entry]:
    """The open handles, asked for a page at a time."""
    page = transport.ask(m.List(), m.Listing)
    yield from page.entries
    while page.more:
        page = transport.ask(m.List(after=page.entries[-1].ref.ref), m.Listing)
        yield from page.entries


def all_caches(transport: Transport) -> list[m.CacheStats]:
    return _if_known(transport, m.ListCaches(), m.CacheListing([])).caches


def all_names(transport: Transport, prefix: str) -> list[str]:
    page = transport.ask(m.ListNames(prefix), m.NameListing)
    names = page.names
    while page.more:
        page = transport.ask(m.ListNames(prefix, names[-1]), m.NameListing)
        names += page.names
    return names


def built(transport: Transport) -> m.BuiltListing:
    return _if_known(transport, m.ListBuilt(10_000), m.BuiltListing([], False))


def all_channels(transport: Transport) -> list[m.ChannelEntry]:
    return _if_known(transport, m.ListChannels(), m.ChannelListing([])).channels


def pinned(transport: Transport, limit: int) -> m.PinnedListing:
    return _if_known(transport, m.ListPinned(limit), m.PinnedListing([], 0, 0))


def _if_known(transport: Transport, request: m.Request, otherwise: T) -> T:
    try:
        return transport.ask(request, type(otherwise))
    except BadRequest:
        return otherwise
