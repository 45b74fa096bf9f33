"""One client's link to its worker, and the choice of route."""

import atexit
import os
import sys
import warnings
import weakref

from bridge.client.attach import attach
from bridge.client.direct import Direct
from bridge.client.inline import Inline
from bridge.client.lease import Lease
from bridge.config import Settings
from bridge.descriptor import Kind
from bridge.endpoint import Endpoint
from bridge.errors import BridgeError, FallbackWarning
from bridge.policy import REASONS, Policy
from bridge.ref import RefIds
from bridge.wire.messages import Done, Hello, Ping, Welcome
from bridge.wire.transport import Transport

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Connection:
    def __init__(self, endpoint: Endpoint, settings: Settings) -> None:
        self.transport = Transport(endpoint, settings.timeout_s)
        welcome = self.transport.call(Hello(), Welcome)
        self.policy = Policy(welcome.max_bytes, client=settings, worker=welcome.switches)
        self.ids = RefIds(int(welcome.arena, 16))
        self.inline = Inline(self.transport, welcome.max_frame_bytes)
        self.direct: Direct | None = None
        self._lease: Lease | None = None
        self._attach_error = ""
        self._warned: set[str] = set()
        if not all(self.policy.obstacles.values()):
            self._attach(endpoint, welcome)
        if self.direct is None:
            self._lease = Lease(self.transport, welcome.lease_s)
            self.transport.call(Ping(), Done)
            self._lease.start()
        _connections.add(self)

    def _attach(self, endpoint: Endpoint, welcome: Welcome) -> None:
        try:
            attachment = attach(endpoint.attach_path)
        except (OSError, ValueError, BridgeError) as error:
            self._attach_error = f" ({error})"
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
        return self.policy.obstacles[kind] or "not_attached"

    def admit_copy(self, kind: Kind, size_bytes: int, exact: bool = True) -> None:
        """Raise what an export that copies would raise, before it has copied anything."""
        self.policy.check_size(size_bytes, exact)
        if self.direct_for(kind):
            self.policy.check_staging()
        else:
            self.policy.check_fallback(self.obstacle(kind))

    def fall_back(self, reason: str) -> None:
        """Raise if copying is forbidden, and otherwise warn, once for each reason."""
        self.policy.check_fallback(reason)
        if self._lease:
            self._lease.start()
        if reason not in self._warned:
            self._warned.add(reason)
            detail = self._attach_error if reason == "not_attached" else ""
            message = f"Bridge is copying data because {REASONS[reason]}{detail}"
            warnings.warn(message, FallbackWarning, stacklevel=_caller_level())

    def end_lease(self) -> None:
        if self._lease:
            self._lease.end()

    def close(self) -> None:
        """The attachment itself lasts until the last view has gone."""
        self.end_lease()
        self.transport.close()
        direct, self.direct = self.direct, None
        if direct:
            direct.attachment.leave()

    def after_fork(self) -> None:
        self.transport.drop_sockets()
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
