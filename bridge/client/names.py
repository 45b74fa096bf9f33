"""Giving a handle its name, and finding the handle that a name has."""

from contextlib import suppress

from bridge.client.connection import Connection
from bridge.client.waiting import or_none, until
from bridge.errors import NameTimeout, handle_not_found
from bridge.ref import Ref, RefLike, check_name, id_of
from bridge.wire.messages import Done, Found, Lookup, Publish

_REMEMBERED = 1024


def publish(connection: Connection, ref: Ref) -> Ref:
    if ref.route != "inline":  # or else the worker has named it already
        connection.await_written(ref)
        connection.transport.call(Publish(ref.ref), Done)
    return ref


def current_id(connection: Connection, name: str) -> str:
    """For an attached client. Only the first time takes a request."""
    direct, places = connection.direct, connection.places
    assert direct is not None
    while not (name in places and (handle := direct.run(direct.post.resolve, places[name]))):
        found = None
        with suppress(ValueError):  # it could be no handle's name
            found = or_none(connection.transport.call, Lookup(check_name(name, "name")), Found)
        if found is None:
            raise handle_not_found(name)
        if len(places) >= _REMEMBERED:
            connection.places = places = {}
        places[name] = found.place
    return connection.ids.format(handle)


def lookup(connection: Connection, name: str, newer_than: RefLike | None, limit_s: float) -> Ref:
    name, old = check_name(name, "name"), "" if newer_than is None else id_of(newer_than)

    def attempt(wait_s: float) -> Found | None:
        return or_none(connection.transport.call, Lookup(name, old, wait_s), Found)

    if found := until(limit_s, connection.slice_s, attempt):
        return found.ref
    raise NameTimeout(f"no {'newer ' * bool(old)}handle got the name {name!r} within {limit_s:g} s")
