"""One client's link to its worker, and the choice of route."""

import atexit
import os
import sys
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from bridge._native import Lane, OtherBuild, now_ns
from bridge.client import marks
from bridge.client.attach import attach
from bridge.client.direct import Direct
from bridge.client.inline import Inline
from bridge.client.lane import Rules
from bridge.client.lease import Lease
from bridge.client.pending import Outgoing
from bridge.client.waiting import DEFAULT, limit_of, until
from bridge.config import Settings
from bridge.descriptor import Kind, Labels, make_ref
from bridge.endpoint import Address, Endpoint
from bridge.errors import (
    BridgeError,
    FallbackWarning,
    NotReady,
    ZeroCopyUnavailable,
    never_written,
)
from bridge.formats.payload import Payload
from bridge.policy import REQUESTED, Policy, explain
from bridge.ref import Ref, RefIds, is_id
from bridge.trace import Operation, Trace
from bridge.wire.messages import Close, Done, Hello, Ping, Welcome
from bridge.wire.transport import LEAST_WAIT_S, Transport

T = TypeVar("T")

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Connection:
    def __init__(self, endpoint: Address, settings: Settings) -> None:
        self.transport = Transport(endpoint, settings.timeout_s)
        welcome = self.transport.call(Hello(stays=True), Welcome)
        self.transport.arena = welcome.arena
        self.policy = Policy(
            welcome.max_bytes, welcome.device_max_bytes, client=settings, worker=welcome.switches
        )
        self.ids = RefIds(int(welcome.arena, 16))
        self.inline = Inline(self.transport, welcome.max_frame_bytes, self.policy.marks)
        self.copy_timeout_s = self.transport.patience_s
        self._sink = marks.sink_for(endpoint) if self.policy.marks else None
        self.direct: Direct | None = None
        self._lease: Lease | None = None
        self._unattached, self._attach_error = "not_attached", ""  # the reason, and its cause
        self._warned: set[str] = set()
        self.forks = 0  # between the process that connected and this one
        self.places: dict[str, int] = {}  # of names, in the table
        self.slice_s = min(welcome.lease_s / 3, LEAST_WAIT_S / 2)  # of a wait in the worker
        if not isinstance(endpoint, Endpoint):
            self._attach_error = "the worker is remote"
        elif not all(self.policy.obstacles.values()):
            self._attach(endpoint, welcome)
        if self.direct is None:
            self._lease = Lease(self.transport, welcome.lease_s)
            self.transport.call(Ping(), Done)
            self._lease.start()
        usable = self.direct_for("dlpack")
        self.lane = Lane(usable.attachment if usable else None, Rules(self.policy))
        _connections.add(self)

    def _attach(self, endpoint: Endpoint, welcome: Welcome) -> None:
        try:
            attachment = attach(endpoint.attach_path, self.transport.patience_s)
        except OtherBuild:
            self._unattached = "other_build"
            return
        except TimeoutError as error:  # a passing stall must not make this client copy for good
            if isinstance(error, BridgeError):
                raise
            raise self.transport.timed_out(self.transport.patience_s or 0) from None
        except (OSError, BridgeError) as error:
            self._attach_error = str(error)
            return
        if attachment.arena_id != int(welcome.arena, 16):
            raise self.transport.gone("was replaced while this client connected")
        self.direct = Direct(attachment, self.transport, self.policy)

    def direct_for(self, kind: Kind) -> Direct | None:
        """The attached routes, if this kind may take them."""
        self.transport.check_open()
        return None if self.policy.obstacles[kind] else self.direct

    def obstacle(self, kind: Kind) -> str:
        """Why `direct_for` gave nothing."""
        return self.policy.obstacles[kind] or self._unattached

    def admit_copy(self, kind: Kind, size_bytes: int, exact: bool = True) -> None:
        """Raise what an export that copies would raise, before it has copied anything."""
        self.policy.check_size(size_bytes, exact)
        if self.direct_for(kind):
            self.policy.check_staging()
        else:
            self.policy.check_fallback(self.obstacle(kind))

    def trace(self, operation: Operation) -> Trace:
        """An attached client can see whether anyone listens, and makes no marks if not."""
        direct = self.direct
        return Trace(
            operation, None if direct and not direct.attachment.marks_wanted else self._sink
        )

    def exporting(
        self,
        export: Callable[[Outgoing], T],
        timeout_s: float | None = DEFAULT,
        is_named: bool = False,
    ) -> T:
        """Run an export, which then leaves nothing behind if it fails or is interrupted."""
        outgoing = Outgoing(limit_of(timeout_s, self.transport.timeout_s))
        try:
            return export(outgoing)
        except BaseException:
            self.abandon(outgoing)
            for ref_id in map(self.ids.format, outgoing.handles):
                if is_named:  # once it has the name, the old version has gone and this one stays
                    self.transport.notify(Close(ref_id, unused=True))
                else:
                    self.discard(ref_id)
            raise

    def abandon(self, outgoing: Outgoing) -> None:
        for request in outgoing.requests.values():
            self.transport.abandon(request)

    def export(
        self,
        payload: Payload,
        labels: Labels,
        trace: Trace,
        outgoing: Outgoing,
        from_host: bool = True,
        reason: str = "",
        cause: str = "",
    ) -> Ref:
        """Export to the host arena. A `reason` says why the tensor could not go to a GPU's."""
        layout = payload.layout
        self.policy.check_size(layout.size_bytes)
        direct = self.direct_for(layout.kind)
        if reason := reason if direct else self.obstacle(layout.kind):
            if layout.mutable:
                raise ZeroCopyUnavailable(
                    f"mutable=True needs sharing, but {explain(reason, cause)}", reason
                )
            self.fall_back(reason, cause)
        if direct is None:
            return self.inline.export(payload, labels, trace, outgoing, reason)
        span = trace.sink and from_host and trace.start()  # a copy from a GPU marks its own stream
        handle, layout = direct.export(payload, labels, trace, outgoing, reason)
        if span:
            trace.end(span, layout.size_bytes)
        return make_ref(self.ids.format(handle), layout, labels.details)

    def await_written(self, ref: Ref) -> None:
        """Before a handle is sent or named, so that a stalled GPU holds up only its producer."""
        if ref.device == "cpu" or not (direct := self.direct):
            return
        timeout_s = self.copy_timeout_s
        wait = partial(direct.run, direct.attachment.await_ready, self.ids.parse(ref.ref))
        if not (ready := until(limit_of(timeout_s, None), self.slice_s, wait)):
            raise NotReady.after(ref.ref, timeout_s) if ready is None else never_written(ref.ref)

    def close_handle(self, id_or_name: str) -> None:
        if (direct := self.direct) and is_id(id_or_name):
            direct.run(direct.attachment.close, self.ids.parse(id_or_name), now_ns())
        else:
            self.inline.close(id_or_name, False)

    def discard(self, ref_id: str) -> None:
        """Close a handle on the way out of a call that has failed."""
        if self.direct is None:
            return self.transport.notify(Close(ref_id))
        with suppress(BridgeError):
            self.close_handle(ref_id)
        return None

    def keep_lease(self) -> None:
        if self._lease:
            self._lease.start()

    def move(self, reason: str, cause: str = "") -> None:
        """The same as `fall_back`, but a copy that was asked for gets no warning."""
        self.policy.check_move(reason, cause)
        if reason != REQUESTED:
            self.fall_back(reason, cause)

    def fall_back(self, reason: str, cause: str = "") -> None:
        """Raise if copying is forbidden, and otherwise warn, once for each reason."""
        cause = self._attach_error if reason == "not_attached" else cause
        self.policy.check_fallback(reason, cause)
        self.keep_lease()
        if reason not in self._warned:
            self._warned.add(reason)
            message = f"Bridge is copying data because {explain(reason, cause)}"
            warnings.warn(message, FallbackWarning, stacklevel=_caller_level())

    def end_lease(self) -> None:
        if self._lease:
            self._lease.end()

    def close(self) -> None:
        """The attachment itself lasts until the last view has gone."""
        self.lane.shut()
        self.end_lease()
        self.transport.close()
        direct, self.direct = self.direct, None
        if direct:
            direct.attachment.leave()

    def after_fork(self) -> None:
        self.forks += 1
        self.transport.after_fork()
        if identity := self.direct or self._lease:
            identity.reset()


def _caller_level() -> int:
    """The `stacklevel` of the first frame outside this package, as seen by our caller."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    return level


_connections: weakref.WeakSet[Connection] = weakref.WeakSet()


def _after_fork() -> None:
    for connection in list(_connections):
        connection.after_fork()


@atexit.register
def _end_leases() -> None:
    for connection in list(_connections):
        connection.end_lease()


os.register_at_fork(after_in_child=_after_fork)
