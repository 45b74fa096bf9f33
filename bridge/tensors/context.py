"""What codecs and GPU code know of the client that they work for."""

import sys
from collections.abc import Callable

from bridge import _native
from bridge._native import Progress, Region
from bridge.common.config import Switches
from bridge.common.policy import REQUESTED, Policy, explain
from bridge.common.warning import warn
from bridge.errors import FallbackWarning, HandleNotFound, ZeroCopyUnavailable, handle_not_found
from bridge.ref import RefIds
from bridge.telemetry.trace import Sink, Trace
from bridge.wire.descriptor import Kind, Layout, encode
from bridge.wire.messages import Direction
from bridge.wire.transport import Transport

_MOST_WARNINGS = 256


class Context:
    """Checks each copy of data against the client's policy, and reports it."""

    is_memoizing = False  # its readers copy what is on a GPU, unless they promise not to write
    uses_arena = True  # for parts of what it encodes. If not, a payload has all of its own bytes.

    def __init__(
        self, transport: Transport, policy: Policy, ids: RefIds, sink: Sink | None
    ) -> None:
        self.transport, self.policy, self.ids, self.sink = transport, policy, ids, sink
        self.copy_timeout_s = transport.patience_s
        self.session: _native.Session | None = None  # while the client is attached
        self.unattached_reason, self.attach_error = "not_attached", ""
        self.may_pickle = False
        self.keep_lease: Callable[[], None] = lambda: None
        self._warned: set[str] = set()

    def pickling(self) -> "Context":
        """This one, for a caller who opts in to the pickles of this user's attached clients."""
        return _Pickling(self)

    def attached(self) -> _native.Session:
        self.transport.check_open()
        assert self.session is not None
        return self.session

    def not_found(self, ref_id: str) -> HandleNotFound:
        """For an attached client that has found a handle closed."""
        _, cause = self.attached().attachment.ending_of(self.ids.parse(ref_id))
        return handle_not_found(ref_id, cause)

    def fallback_reason(self, kind: Kind) -> str:
        """Why data of this kind has to travel in requests. Empty if it need not."""
        self.transport.check_open()
        return self.policy.fallback_reasons[kind] or (
            "" if self.session else self.unattached_reason
        )

    def sharing(self, kind: Kind) -> _native.Session | None:
        """The session, unless data of this kind has to travel in requests."""
        return None if self.fallback_reason(kind) else self.session

    @property
    def can_pass_pickles(self) -> bool:
        """Whether any reader would open a pickle that this client exports."""
        return bool(self.sharing("tree"))

    def admit_copy(self, kind: Kind, size_bytes: int, exact: bool = True) -> None:
        """Raise what an export that copies would raise, before it has copied anything."""
        self.policy.check_size(size_bytes, exact)
        if reason := self.fallback_reason(kind):
            self.policy.check_fallback(reason)
        else:
            self.policy.check_staging()

    def fall_back(self, reason: str, cause: str = "") -> None:
        """Raise if copying is forbidden, and otherwise warn, once for each reason."""
        cause = self.attach_error if reason == "not_attached" else cause
        self.policy.check_fallback(reason, cause)
        self.keep_lease()
        self.warn_once(reason, cause)

    def warn_once(self, reason: str, cause: str, subject: str = "") -> None:
        """Once for each reason and subject."""
        if subject and len(self._warned) >= _MOST_WARNINGS:
            return
        if reason + subject not in self._warned:
            self._warned.add(reason + subject)
            warn(f"Bridge is copying data because {explain(reason, cause)}", FallbackWarning)

    def private(self, region: Region) -> Region:
        """The same bytes, where a write reaches no other reader, unless they are `mutable`."""
        if region.writable:
            return region
        if not region.in_arena:  # it is a copy already
            return region.as_writable()
        try:
            return region.copy_on_write()
        except OSError:
            self.fall_back("mapping")
        memoryview(copy := Region.allocate(region.size))[:] = memoryview(region)
        return copy

    def fall_back_for_export(
        self, layout: Layout, progress: Progress, reason: str, cause: str = ""
    ) -> None:
        self.policy.check_size(layout.size_bytes)
        if layout.mutable:
            raise ZeroCopyUnavailable(
                f"mutable=True needs sharing, but {explain(reason, cause)}", reason
            )
        self.fall_back(reason, cause)
        progress.reason = reason

    def allow_move(self, reason: str, cause: str = "") -> None:
        """The same as `fall_back`, but a copy that was asked for gets no warning."""
        self.policy.check_move(reason, cause)
        if reason != REQUESTED:
            self.fall_back(reason, cause)

    def trace(self, direction: Direction, progress: Progress) -> Trace:
        """An attached client can see whether anyone listens, and makes no marks if not."""
        is_unheard = (session := self.session) and not session.attachment.marks_wanted
        return Trace(direction, None if is_unheard else self.sink, progress.id)

    def report_copy(self, ref_id: str, layout: Layout, progress: Progress) -> None:
        if session := self.session:
            session.report_import(self.ids.parse(ref_id), encode(layout), progress)


class _Pickling(Context):
    """It has the other's attributes themselves, so that it follows every change of them."""

    is_memoizing = True

    def __init__(self, context: Context) -> None:
        self.__dict__ = context.__dict__

    @property
    def may_pickle(self) -> bool:  # type: ignore[override]
        return True


class Detached(Context):
    """For a value that is written or read in this process's own memory, with no worker."""

    def __init__(self, may_pickle: bool, max_bytes: int | None = None) -> None:
        self.policy = Policy(max_bytes or sys.maxsize, None, client=Switches())
        self.sink = self.session = self.copy_timeout_s = None
        self.may_pickle = may_pickle
        self.keep_lease = lambda: None
        self._warned = set()

    def fallback_reason(self, kind: Kind) -> str:
        return "not_attached"

    @property
    def can_pass_pickles(self) -> bool:
        return True
