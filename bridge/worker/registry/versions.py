"""Keeps the versions of built values, and decides which of them is in front.

The front is what `get(name)` or `cache[key]` gives. The other versions are hidden entries of a
cache. A version moves by getting a new handle on the same blocks, so no data is copied.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from bridge._native import ExportOptions, versioned
from bridge.telemetry.events import Caller
from bridge.wire.descriptor import decode_details, decode_layout, encode
from bridge.wire.export_options import make_options
from bridge.wire.limits import MAX_VERSIONS
from bridge.wire.manifest import Manifest
from bridge.worker.registry.changes import Change
from bridge.worker.registry.registry import Registry
from bridge.worker.store.names import Names
from bridge.worker.store.store import Store
from bridge.worker.store.waits import NotYet


class Shelf(NamedTuple):
    """Where the versions of one value are."""

    cache: int
    key: bytes
    name: str | None  # that is its front
    has_entry: bool  # whether the key's entry is its front

    @property
    def has_front(self) -> bool:
        return self.has_entry or self.name is not None


class Move(NamedTuple):
    """A handle that is to go to a shelf."""

    source: int
    caller: Caller
    manifest: Manifest | None = None  # unless it has its own already
    persist: bool | None = None
    replaces: Collection[int] = ()  # handles that the caller has found to be of no more use


class Versions:
    def __init__(self, store: Store, names: Names, registry: Registry) -> None:
        self._store = store
        self._handles = store.handles
        self._names = names
        self._registry = registry

    def front(self, shelf: Shelf) -> int:
        """Zero if there is none."""
        if shelf.name is not None:
            return self._names.handle_of(shelf.name)
        if not shelf.has_entry:
            return 0
        ref_id = self._handles.session.find_cached(shelf.cache, shelf.key, False)
        return self._store.ids.parse(ref_id or "")

    def behind(self, shelf: Shelf) -> dict[int, int]:
        """The handles that are not in front, by the version's number."""
        found = self._handles.session.describe_versions(shelf.cache, shelf.key)
        numbers = found.keys() & self._numbers(shelf)
        return {number: self._store.ids.parse(found[number][0]) for number in sorted(numbers)}

    def manifest_of(self, handle: int) -> Manifest | None:
        described = self._handles.describe(handle)
        return described[1].built if described else None

    def place(self, move: Move, shelf: Shelf, now: float) -> Change[None]:
        """Gives the source a handle on the shelf, which the change names. The source stays open.

        It never takes the place of a published value, unless the move `replaces` that.
        """
        is_name_busy = shelf.name is not None and self._registry.is_changing(shelf.name)
        if is_name_busy or self._handles.is_ready(move.source) is None:
            raise NotYet()
        for handle in set(move.replaces) & set(self.behind(shelf).values()):
            self._registry.close(handle, "replaced", move.caller, now)
        front = self.front(shelf)
        is_front_kept = bool(front) and front != move.source and front not in move.replaces
        if not shelf.has_front or (is_front_kept and not self.manifest_of(front)):
            handle = self._put_behind(move, shelf, now) if move.manifest else move.source
            return Change(handle=handle, is_done=True)
        change_front = self._name if shelf.name is not None else self._enter
        if is_front_kept and self._is_in_memory(front):
            self._put_behind(Move(front, move.caller), shelf, now, spared=move.source)
        return change_front(move, shelf, front, now)

    def set_default(self, move: Move, shelf: Shelf, now: float) -> bool:
        """Makes the source the key's entry. False if the key has one already."""
        if self._handles.is_ready(move.source) is None:
            raise NotYet()
        if self.front(shelf):
            return False
        handle = self._seal(move, self._entry_options(move, shelf, 0, now).yielding(), now)
        return self.front(shelf) in (0, handle)

    def _numbers(self, shelf: Shelf) -> range:
        return range(shelf.has_entry, MAX_VERSIONS)

    def _is_in_memory(self, handle: int) -> bool:
        blocks = self._store.residency.blocks_of(handle)
        return bool(blocks) and not any(block.is_spilled for block in blocks)

    def _name(self, move: Move, shelf: Shelf, front: int, now: float) -> Change[None]:
        stays_persisted = move.persist is None and self._registry.is_persisted(front)
        ttl_s = None if move.persist or stays_persisted else self._ttl_of(move.source, now)
        options = make_options(name=shelf.name, ttl_s=ttl_s, producer=move.caller.session)
        handle = self._seal(move, options, now)
        naming = self._registry.publish(handle, move.persist, move.caller, now)
        naming.handle = handle
        return naming

    def _enter(self, move: Move, shelf: Shelf, front: int, now: float) -> Change[None]:
        options = self._entry_options(move, shelf, 0, now)
        handle = self._seal(move, options if front else options.yielding(), now)
        self._store.index.reconcile(front, now)
        return Change(handle=self.front(shelf) or handle, is_done=True)

    def _put_behind(self, move: Move, shelf: Shelf, now: float, spared: int = 0) -> int:
        """If every number is taken, it has that of the version which was used longest ago."""
        taken = self.behind(shelf)
        number = next((own for own in self._numbers(shelf) if own not in taken), None)
        if number is None:
            others = [own for own in taken if taken[own] != spared]
            number = min(others, key=lambda own: self._store.admin.last_use(taken[own]))
            self._registry.close(taken[number], "evicted", move.caller, now)
        if number:
            self._store.admin.allow_versions(shelf.cache)
        return self._seal(move, self._entry_options(move, shelf, number, now), now)

    def _entry_options(self, move: Move, shelf: Shelf, number: int, now: float) -> ExportOptions:
        options = make_options(ttl_s=self._ttl_of(move.source, now), producer=move.caller.session)
        return options.for_cache(versioned(shelf.cache, number), shelf.key)

    def _ttl_of(self, handle: int, now: float) -> float | None:
        due = self._store.index.due(handle)
        return None if math.isinf(due) else max(due - now, 0.0)

    def _seal(self, move: Move, options: ExportOptions, now: float) -> int:
        opened = self._handles.session.open(move.source)
        if opened is None:
            raise self._handles.not_found(self._store.ids.format(move.source))
        layout = replace(decode_layout(opened.layout), name=None)
        details = decode_details(opened.details)
        details = replace(details, built=move.manifest or details.built)
        return self._handles.seal(opened.buffers, (encode(layout), encode(details)), options, now)
