"""Which handle each name has. Only the registry changes that. Clients read it in the table."""

from collections.abc import Iterator

from bridge.errors import CapacityExceeded, HandleNotFound, handle_not_found
from bridge.ref import is_id, name_hash
from bridge.worker.store.store import Store

_FIRST_SWEEP = 1024


class Names:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._admin = store.name_admin
        self._places: dict[str, int] = {}  # also of some whose handle has closed since
        self._built: dict[str, int] = {}  # their handles, some of which may have closed since
        self._sweep_at = _FIRST_SWEEP
        self._has_forgotten = False  # some of those
        self.version = 0

    def restore(self) -> None:
        for place, handle in self._admin.recover():
            self._has_forgotten = True
            if name := self.name_of(handle):
                self._places[name] = place
                self._note_if_built(name, handle)
            else:
                self._admin.remove(place)

    def place_of(self, name: str) -> int:
        return self._places.get(name, 0)

    def name_of(self, handle: int) -> str | None:
        """The one that it was exported with, which it may not have been given yet."""
        described = self._store.handles.describe(handle)
        return described[0].name if described else None

    def handle_of(self, id_or_name: str) -> int:
        """Zero if no open handle has that name."""
        if is_id(id_or_name):
            return self._store.ids.parse(id_or_name)
        place = self._places.get(id_or_name)
        return self._store.handles.attachment.resolve(place) if place else 0

    @property
    def has_built(self) -> bool:
        return bool(self._built)

    def built(self) -> list[int]:
        """The handles of the names whose value was built, rather than published."""
        self._built = {
            name: own for name, own in self._built.items() if own == self.handle_of(name)
        }
        return list(self._built.values())

    def files(self) -> dict[str, int]:
        """Those that the table says are persisted."""
        found = {name: self._admin.file_at(place) for name, place in self._places.items()}
        return {name: file for name, file in found.items() if file}

    def not_found(self, id_or_name: str) -> HandleNotFound:
        handles = self._store.handles
        if is_id(id_or_name):
            return handles.not_found(id_or_name)
        cause = "nothing has been put under that name"
        if place := self._places.get(id_or_name):
            ending = handles.cause_of_ending(self._admin.handle_at(place))
            cause = f"the value that had that name has gone, since {ending}"
        elif self._has_forgotten:
            cause += ", or its value was closed long ago"
        return handle_not_found(id_or_name, cause)

    def starting_with(self, prefix: str, after: str) -> Iterator[str]:
        """In order."""
        names = sorted(name for name in self._places if name > after and name.startswith(prefix))
        return filter(self.handle_of, names)

    def reserve(self, name: str) -> int:
        """Gives its place in the table. Raises if there is none to be had."""
        if name not in self._places:
            self._places[name] = self._add()
        return self._places[name]

    def set(self, name: str, handle: int, file: int) -> int | None:
        """Gives the handle that had the name, or zero. None if the new one has closed.

        `file` is the one that it is persisted in, or zero.
        """
        place = self.reserve(name)
        old = self._admin.handle_at(place)
        if not self._admin.set(place, handle, file):
            return None
        self.version += 1
        self._note_if_built(name, handle)
        self._admin.announce(name_hash(name))
        return 0 if old == handle else old

    def forget_file(self, name: str) -> None:
        if place := self._places.get(name):
            self._admin.forget_file(place)

    def _note_if_built(self, name: str, handle: int) -> None:
        described = self._store.handles.describe(handle)
        if described and described[1].built:
            self._built[name] = handle
            self._store.admin.touch(handle)

    def _add(self) -> int:
        if len(self._places) >= self._sweep_at:
            self._sweep()
        try:
            return self._admin.add()
        except CapacityExceeded:
            self._sweep()
            return self._admin.add()

    def _sweep(self) -> None:
        for name in [name for name in self._places if not self.handle_of(name)]:
            self._admin.remove(self._places.pop(name))
            self._has_forgotten = True
        self._sweep_at = 2 * len(self._places) + _FIRST_SWEEP
