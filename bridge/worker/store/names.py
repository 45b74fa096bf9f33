"""Which handle each name has. Only the worker changes a name, and clients read it in the table."""

from collections.abc import Callable, Iterator

from bridge.errors import CapacityExceeded, HandleNotFound, handle_not_found
from bridge.ref import is_id, name_hash
from bridge.worker.store.store import Store

_FIRST_SWEEP = 1024


class Names:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._places: dict[str, int] = {}  # also of some whose handle has closed since
        self._sweep_at = _FIRST_SWEEP
        self._has_forgotten = False  # some of those
        self.version = 0

    def restore(self) -> None:
        for place, handle in self._store.channel_admin.names():
            self._has_forgotten = True
            if name := self._name_of(handle):
                self._places[name] = place
            else:
                self._store.channel_admin.remove_name(place)

    def place_of(self, name: str) -> int:
        return self._places.get(name, 0)

    def handle_of(self, id_or_name: str) -> int:
        """Zero if no open handle has that name."""
        if is_id(id_or_name):
            return self._store.ids.parse(id_or_name)
        place = self._places.get(id_or_name)
        return self._store.handles.attachment.resolve(place) if place else 0

    def not_found(self, id_or_name: str) -> HandleNotFound:
        if is_id(id_or_name):
            return handle_not_found(id_or_name)
        cause = "nothing has been put under that name"
        if id_or_name in self._places:
            cause = "the value that had that name has been closed or taken, or has expired"
        elif self._has_forgotten:
            cause += ", or its value was closed long ago"
        return HandleNotFound(f"no open handle {id_or_name[:80]!r}: {cause}")

    def starting_with(self, prefix: str, after: str) -> Iterator[str]:
        """In order."""
        names = sorted(name for name in self._places if name > after and name.startswith(prefix))
        return filter(self.handle_of, names)

    def publish(self, handle: int, close: Callable[[int, str], object], file: int = 0) -> bool:
        """Give a handle the name in its details. Importers find the old one open, or this one.

        `file` is the one that it is persisted in. False if the handle has closed.
        """
        admin = self._store.channel_admin
        if not (name := self._name_of(handle)):
            return False
        try:
            place = self._places.get(name) or self._add(name)
        except CapacityExceeded:
            close(handle, "cancelled")
            raise
        old = admin.named(place)
        if (is_open := admin.set_name(place, handle, file)) and old != handle:
            close(old, "replaced")
        self.version += 1
        admin.announce_name(name_hash(name))
        return is_open

    def _name_of(self, handle: int) -> str | None:
        described = self._store.handles.describe(handle)
        return described[0].name if described else None

    def _add(self, name: str) -> int:
        if len(self._places) >= self._sweep_at:
            self._sweep()
        try:
            place = self._store.channel_admin.add_name()
        except CapacityExceeded:
            self._sweep()
            place = self._store.channel_admin.add_name()
        self._places[name] = place
        return place

    def _sweep(self) -> None:
        for name in [name for name in self._places if not self.handle_of(name)]:
            self._store.channel_admin.remove_name(self._places.pop(name))
            self._has_forgotten = True
        self._sweep_at = 2 * len(self._places) + _FIRST_SWEEP
