"""Gives names, persists their values and closes handles.

The changes to one name are made in the order in which they were asked for. Each changes the disk
first and the table second, so one that fails leaves the name as it was, and can be tried again.
"""

import math
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from bridge._native import now_ns
from bridge.errors import BadRequest, BridgeError, StorageError
from bridge.ref import is_id
from bridge.telemetry import events
from bridge.telemetry.events import NOBODY, Caller
from bridge.telemetry.publisher import Publisher
from bridge.wire.export_options import check_data_dir
from bridge.worker import guard
from bridge.worker.recovery.checkpoint import Checkpoint
from bridge.worker.recovery.journal import Journal, Step
from bridge.worker.registry.changes import Change, Naming, Removal
from bridge.worker.store.handles import Journalling, unjournalled
from bridge.worker.store.names import Names
from bridge.worker.store.store import Store
from bridge.worker.store.waits import NotYet

if TYPE_CHECKING:
    from bridge.worker.disk.persistence import Persistence

T = TypeVar("T")

_NEVER_NAMED = ("cancelled", "dropped", "abandoned", "lost")  # the endings of a failed export


class Persisted(NamedTuple):
    handle: int
    file: int


class Registry:
    def __init__(
        self,
        store: Store,
        names: Names,
        journal: Journal,
        checkpoint: Checkpoint,
        publisher: Publisher,
        persistence: "Persistence | None",
    ) -> None:
        self._store = store
        self._names = names
        self._journal = journal
        self._checkpoint = checkpoint
        self._publisher = publisher
        self._persistence = persistence
        self.persisted: dict[str, Persisted] = {}
        self._queues: dict[str, deque[Naming | Removal[Any]]] = {}  # by name
        self._namings: dict[int, Naming] = {}  # those in the queues, by handle

    # Asking for changes

    def publish(
        self, handle: int, persist: bool | None, caller: Caller, now: float
    ) -> Change[None]:
        """Gives a new handle the name that it was exported with. Asking again does no harm."""
        if naming := self._namings.get(handle):
            return naming
        handles = self._store.handles
        if handles.is_ready(handle) is False:
            if handles.ending_of(handle) in _NEVER_NAMED:
                raise handles.not_found(self._store.ids.format(handle))
            return Change(is_done=True)
        name = self._names.name_of(handle)
        if not name or self._store.channel_admin.is_placed(handle):
            return Change(is_done=True)
        naming = Naming(name=name, handle=handle, caller=caller, persist=persist)
        if persist or name in self.persisted or name in self._queues:
            naming.opened = handles.session.open(handle)
        self._namings[handle] = naming
        self._add(naming, now)
        return naming

    def remove(self, id_or_name: str, then: Callable[[float], T], now: float) -> Change[T]:
        """Calls `then`, which is to close that value, once the value is not on disk."""
        handle = self._store.ids.parse(id_or_name) if is_id(id_or_name) else 0
        name = self._persisted_name(handle) if is_id(id_or_name) else id_or_name
        if name not in self.persisted and name not in self._queues:
            return Change(is_done=True, value=then(now))
        removal = Removal(name=name, handle=handle, then=then)
        self._add(removal, now)
        return removal

    def close(
        self,
        handle: int,
        reason: str,
        caller: Caller,
        now: float,
        journal: Journalling = unjournalled,
    ) -> bool:
        """True if this call is the one that closed it. Any file of its goes afterwards.

        A handle whose file is being committed stays, since the name's last version is going.
        """
        started_ns = now_ns()
        if (naming := self._namings.get(handle)) and not self._call_off(naming):
            return False
        if (layout := self._store.handles.close(handle, reason, now, journal)) is None:
            return False
        self._publisher.publish(events.CLOSE, handle, layout, caller, started_ns, reason=reason)
        if layout.name and self._is_persisted(layout.name, handle):
            self._add(Removal(name=layout.name, handle=handle, then=lambda _: None), now)
        return True

    def call_off_all(self, session: int, now: float) -> None:
        """The client has gone."""
        for naming in [own for own in self._namings.values() if own.caller.session == session]:
            self.close(naming.handle, "cancelled", naming.caller, now)

    def is_landing(self, session: int) -> bool:
        """Whether a name has yet to get a value that this client gave up too late."""
        namings = self._namings.values()
        return any(own.is_given_up and own.caller.session == session for own in namings)

    def is_changing(self, name: str) -> bool:
        return name in self._queues

    def is_persisted(self, handle: int) -> bool:
        return bool(self._persisted_name(handle))

    def count_persisted(self) -> int:
        """Those that would outlast the service."""
        has_folder = self._persistence is not None and self._persistence.is_usable
        return len(self.persisted) if has_folder else 0

    @property
    def has_changes(self) -> bool:
        return bool(self._queues)

    def poll(self, now: float) -> None:
        for name in list(self._queues):
            self._advance(name, now)

    def give_name(self, name: str, handle: int, file: int, caller: Caller, now: float) -> bool:
        """The step on the table. Importers find the old handle open, or this one.

        False if the handle has closed.
        """
        self._journal.begin(Step.NAME, 0, 0, handle, file)
        self._journal.end(True)  # the next worker would finish it
        if (old := self._names.set(name, handle, file)) is None:
            return False
        if file:
            self.persisted[name] = Persisted(handle, file)
        else:
            self.persisted.pop(name, None)
        if old:
            self.close(old, "replaced", caller, now)
        return True

    def forget_file(self, name: str) -> None:
        del self.persisted[name]
        self._names.forget_file(name)

    # Making them

    def _persisted_name(self, handle: int) -> str:
        """Empty unless the handle is persisted."""
        name = self._names.name_of(handle) if self.persisted else None
        return name if name and self._is_persisted(name, handle) else ""

    def _is_persisted(self, name: str, handle: int) -> bool:
        return name in self.persisted and self.persisted[name].handle == handle

    @property
    def _disk(self) -> "Persistence":
        check_data_dir(self._persistence is not None)
        assert self._persistence is not None
        return self._persistence

    def _add(self, change: Naming | Removal[Any], now: float) -> None:
        queue = self._queues.setdefault(change.name, deque())
        queue.append(change)
        if len(queue) == 1:
            self._advance(change.name, now)

    def _advance(self, name: str, now: float) -> None:
        """Makes the name's changes, until one has to wait."""
        while (queue := self._queues.get(name)) and not (change := queue[0]).is_on_disk:
            if not self._step(change, partial(self._begin, change, now), now):
                return

    def _step(self, change: Naming | Removal[Any], step: Callable[[], None], now: float) -> bool:
        """True if the change has ended with it."""
        try:
            step()
        except NotYet:
            return False
        except BridgeError as error:
            change.error = error.with_traceback(None)
        except Exception as error:
            change.error = guard.report("change a name", error)
        if change.is_on_disk:
            return False
        self._end(change)
        if change.error and isinstance(change, Naming):
            self.close(change.handle, "cancelled", change.caller, now)
        return True

    def _end(self, change: Naming | Removal[Any]) -> None:
        change.is_done = True
        queue = self._queues[change.name]
        queue.remove(change)
        if not queue:
            del self._queues[change.name]
        if isinstance(change, Naming):
            del self._namings[change.handle]
            if change.write:
                self._checkpoint.save("write", change.write.file, None)
            change.opened = change.write = None

    def _after_disk(
        self,
        change: Naming | Removal[Any],
        finish: Callable[[float], None],
        failure: BridgeError | None,
        now: float,
    ) -> None:
        def step() -> None:
            if failure:
                raise failure
            finish(now)

        change.is_on_disk = False
        self._step(change, step, now)
        self._advance(change.name, now)

    def _call_off(self, naming: Naming) -> bool:
        """False if it is too late."""
        if naming.is_given_up:
            return False
        if naming.is_on_disk and not (naming.write and self._disk.abort(naming.write)):
            naming.is_given_up = True
            return False
        naming.error = StorageError(f"the new value of {naming.name!r} was closed before it had it")
        self._end(naming)
        return True

    def _begin(self, change: Naming | Removal[Any], now: float) -> None:
        last = self.persisted.get(change.name)
        if isinstance(change, Removal):
            is_meant = last is not None and change.handle in (0, last.handle)
            self._without_file(change, last if is_meant else None, now)
        elif change.persist or (last and change.persist is None):
            self._begin_write(change, last.file if last else 0, now)
        else:
            self._without_file(change, last, now)

    def _without_file(
        self, change: Naming | Removal[Any], going: Persisted | None, now: float
    ) -> None:
        """Makes a change that leaves the name's value only in memory, or closes it."""

        def finish(now: float) -> None:
            if going:
                self.forget_file(change.name)
            if isinstance(change, Removal):
                change.value = change.then(now)
            else:
                self.give_name(change.name, change.handle, 0, change.caller, now)

        if going:
            self._disk.remove(going.file, "value", partial(self._after_disk, change, finish))
            change.is_on_disk = True
        else:
            finish(now)

    def _begin_write(self, naming: Naming, replaced: int, now: float) -> None:
        name, handle, handles = naming.name, naming.handle, self._store.handles
        if not (naming.opened and (described := handles.describe(handle))):
            raise handles.not_found(self._store.ids.format(handle))
        if described[0].mutable or math.isfinite(self._store.index.due(handle)):
            raise BadRequest(
                f"persist: {name!r} is persisted, so its value cannot be mutable or have a ttl_s. "
                "Say persist=False to take it off the disk"
            )
        if handles.is_ready(handle) is None:
            raise NotYet()
        self._names.reserve(name)
        then = partial(self._after_disk, naming, partial(self._finish_write, naming))
        naming.write = self._disk.write(name, handle, naming.opened, replaced, then, now)
        naming.is_on_disk = True
        self._checkpoint.save("write", naming.write.file, handle)

    def _finish_write(self, naming: Naming, now: float) -> None:
        assert naming.write is not None
        name, file = naming.name, naming.write.file
        if not self.give_name(name, naming.handle, file, naming.caller, now):
            # Its client has closed it in the table, and the last version has left the disk.
            self.give_name(name, self._disk.load(file, naming.write.stored, now), file, NOBODY, now)
