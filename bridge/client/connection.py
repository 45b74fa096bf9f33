"""One client's connection to its worker: its set-up, its choice of backend, and its end."""

import atexit
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from bridge._native import Attachment, ExportOptions, OtherBuild, Progress
from bridge.client import leftovers
from bridge.client.attach import attach
from bridge.client.backends.link import WorkerLink
from bridge.client.backends.mixed import MixedBackend
from bridge.client.backends.requests import RequestBackend
from bridge.client.backends.shared_memory import SharedMemoryBackend
from bridge.client.decoder import Decoder
from bridge.client.lease import Lease
from bridge.client.offloading import is_small
from bridge.client.table_waits import TableWaits
from bridge.client.view import View
from bridge.codecs import table
from bridge.codecs.registry import Encode
from bridge.common.config import Settings
from bridge.common.cooperative import Scheduler, current, running
from bridge.common.endpoint import Address, Endpoint
from bridge.common.policy import Policy
from bridge.common.waiting import DEFAULT, limit_of
from bridge.errors import BridgeError, WorkerTimeout, WorkerUnavailable
from bridge.frameworks.known import Choice, parse_choice
from bridge.ref import RefIds
from bridge.telemetry import marks
from bridge.tensors.context import Context
from bridge.wire import messages as m
from bridge.wire import processes
from bridge.wire.transport import LEAST_WAIT_S, Transport, once_started


class Connection:
    def __init__(self, endpoint: Address, settings: Settings) -> None:
        self.transport = transport = Transport(endpoint, settings.timeout_s)
        self.welcome = welcome = transport.ask(m.Hello(True, processes.own_key()), m.Welcome)
        transport.arena, transport.has_disk = welcome.arena, welcome.has_data_dir
        self._settings = settings
        self._successors: list[Connection] = []  # the first one counts
        self._checked_changes = transport.changes
        # False once the service has gone. A worker that it restarts is still the same service.
        self.is_up: Callable[[], bool] = self._ask_if_up
        policy = Policy(
            welcome.max_bytes, welcome.device_max_bytes, client=settings, worker=welcome.switches
        )
        sink = marks.sink_for(endpoint) if policy.marks else None
        self.context = context = Context(transport, policy, RefIds(int(welcome.arena, 16)), sink)
        context.may_pickle = settings.pickle
        self.reuses_builds = settings.reuse and welcome.keeps_versions
        self.limit_s = limit_of(settings.timeout_s, None)
        self.slice_s = min(welcome.lease_s / 3, LEAST_WAIT_S / 2)  # of a wait in the worker
        self.free_unreferenced = leftovers.freer_for(context)
        self.at_end: set[Callable[[], None]] = set()  # each is called while requests still work
        self.forks = 0  # between the process that connected and this one
        self.requests = RequestBackend(context, welcome.max_frame_bytes)
        self.backend: RequestBackend | SharedMemoryBackend | MixedBackend = self.requests
        self._decoders: dict[Choice, Decoder] = {}
        self._table_waits: dict[Scheduler, TableWaits] = {}
        self._link: WorkerLink | None = None
        self._lease: Lease | None = None
        if attachment := self._attach(endpoint):
            self._link = WorkerLink(attachment, context)
            self._link.identify()
            self.is_up = attachment.has_service
            context.session = self._link.open_session()
            backend = MixedBackend if any(policy.fallback_reasons.values()) else SharedMemoryBackend
            self.backend = backend(context, self.requests)
        else:
            self._lease = Lease(transport, welcome)
            context.keep_lease = self._lease.start
            self._lease.ping()
            self._lease.start()
        self.values = self.decoder_for(None)
        self.views = Decoder(context, View, "dlpack")
        self.tables = Decoder(context, table.decode_arrow, "arrow")
        _connections.add(self)

    def _ask_if_up(self) -> bool:
        transport = self.transport
        if transport.changes == self._checked_changes and transport.has_idle_connection():
            return True
        try:
            is_same = transport.ask(m.Hello(), m.Welcome).arena == transport.arena
        except WorkerTimeout:
            raise
        except WorkerUnavailable:
            return False
        self._checked_changes = transport.changes if is_same else -1
        return is_same

    def successor(self) -> "Connection":
        """For one that is not up: a connection to the service that has taken its place.

        There is no lock, as a finalizer may call it. Of several that are made at once, one is kept.
        """
        transport, settings = self.transport, self._settings
        if not self._successors:
            transport.check_open()
            try:
                own = once_started(
                    settings.wait_s, lambda: Connection(transport.endpoint, settings)
                )
            except WorkerTimeout:
                raise
            except WorkerUnavailable:
                raise transport.gone() from None
            self._successors.append(own)
            if self._successors[0] is not own:
                own.close()
            else:
                self.close()
                transport.was_replaced = True
        return self._successors[0]

    def _attach(self, endpoint: Address) -> Attachment | None:
        context, transport = self.context, self.transport
        if not isinstance(endpoint, Endpoint):
            context.attach_error = "the worker is remote"
            return None
        if all(context.policy.fallback_reasons.values()):
            return None
        try:
            attachment = attach(endpoint.attach_path, transport.patience_s)
        except OtherBuild:
            context.unattached_reason = "other_build"
            return None
        except TimeoutError as error:  # a passing stall must not make this client copy for good
            if isinstance(error, BridgeError):
                raise
            raise transport.timed_out(transport.patience_s or 0) from None
        except (OSError, BridgeError) as error:
            context.attach_error = str(error)
            return None
        if attachment.arena_id != int(self.welcome.arena, 16):
            raise transport.gone("was replaced while this client connected")
        return attachment

    def decoder_for(self, framework: object) -> Decoder:
        """For `get`, with its `framework` argument."""
        if (decoder := self._decoders.get(choice := parse_choice(framework))) is None:
            decoder = self._decoders[choice] = Decoder.for_values(self.context, choice)
        return decoder

    def limit_of(self, timeout_s: float | None) -> float:
        return self.limit_s if timeout_s is DEFAULT else limit_of(timeout_s, None)

    def export(
        self, encode: Encode, value: Any, options: ExportOptions, timeout_s: float | None = DEFAULT
    ) -> Any:
        """As a backend's, but it leaves nothing behind if it fails or is interrupted."""
        if (scheduler := running.scheduler) and not is_small(value):
            again = partial(self.export, encode, value, options, timeout_s)
            return scheduler.offload(again, None if options.transient else self.backend.close)
        progress = Progress(self.limit_s if timeout_s is DEFAULT else limit_of(timeout_s, None))
        try:
            return self.backend.export(encode(value, self.context, progress), options, progress)
        except BaseException:
            self.undo(progress, options.name is not None)
            raise

    def export_transient(
        self, encode: Encode, value: Any, options: ExportOptions, timeout_s: float | None
    ) -> str:
        """The same for a handle that the caller is about to hand to the worker. Gives its id."""
        if (scheduler := running.scheduler) and not is_small(value):
            again = partial(self.export_transient, encode, value, options, timeout_s)
            return scheduler.offload(again, self.backend.close)
        with self.undoing(timeout_s) as progress:
            self.backend.export(encode(value, self.context, progress), options, progress)
            return self.context.ids.format(progress.handle)

    def table_waits(self) -> TableWaits | None:
        """For a call that is about to sleep on the table. None if it may block its thread."""
        if (session := self.context.session) is None or (scheduler := current()) is None:
            return None
        if scheduler not in self._table_waits:
            session.require_worker()  # which gives a forked child its own area
            known = {own: waits for own, waits in self._table_waits.items() if not own.is_closed}
            self._table_waits = known | {scheduler: TableWaits(scheduler, session.attachment)}
        return self._table_waits[scheduler]

    @contextmanager
    def undoing(self, timeout_s: float | None = DEFAULT) -> Iterator[Progress]:
        """For a block that borrows memory or makes a handle."""
        progress = Progress(self.limit_of(timeout_s))
        try:
            yield progress
        except BaseException:
            self.undo(progress)
            raise

    def undo(self, progress: Progress, is_named: bool = False) -> None:
        self.transport.abandon_all(progress)
        if progress.handle and is_named:  # once it has the name, the old version has gone
            self.transport.notify(m.Close(self.context.ids.format(progress.handle), unused=True))
        elif progress.handle:
            self.backend.discard(progress.handle)

    def end_lease(self, process: int = 0) -> None:
        for call in list(self.at_end):
            call()
        if self._lease:
            self._lease.end(process)

    def close(self) -> None:
        """The attachment itself lasts until the last view has gone.

        The context must let go of the session: their cycle is hidden from Python's collector.
        """
        process = processes.own_key(self.welcome.sees_process)
        self.end_lease(process)
        if not (self.welcome.sees_process or self.transport.closed):
            leftovers.keep_handles(self.transport.endpoint, process, self.welcome.lease_s / 4)
        self.transport.close()
        self.is_up = bool  # which gives False
        session, self.context.session = self.context.session, None
        self.backend, self._link, self.transport.prepare = self.requests, None, None
        if session:
            session.attachment.leave(process)
        self._table_waits = {}

    def after_fork(self) -> None:
        self.forks += 1
        self.at_end = set()
        self._table_waits = {}
        self.transport.after_fork()
        if self._link:
            self._link.identify()
        elif self._lease:
            self._lease.reset()


Live = Callable[[], Connection]  # gives a client's connection, which it makes anew if need be

_connections: weakref.WeakSet[Connection] = weakref.WeakSet()


def _after_fork() -> None:
    for connection in list(_connections):
        connection.after_fork()


@atexit.register
def _end_leases() -> None:
    for connection in list(_connections):
        connection.end_lease()


os.register_at_fork(after_in_child=_after_fork)
