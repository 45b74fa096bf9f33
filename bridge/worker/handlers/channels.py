"""Opens and ends channels, and closes the items that nobody will get."""

from bridge.telemetry.events import NOBODY
from bridge.wire import messages as m
from bridge.worker.handlers.channel_proxy import ChannelProxy
from bridge.worker.handlers.objects import ObjectHandlers
from bridge.worker.handlers.parts import Parts
from bridge.worker.sessions import Session
from bridge.worker.store.channels import Member
from bridge.worker.store.wait_queue import PendingRequest
from bridge.worker.store.waits import Unmet


class ChannelHandlers:
    def __init__(self, parts: Parts, objects: ObjectHandlers, proxy: ChannelProxy) -> None:
        self._store, self._channels = parts.store, parts.channels
        self._admin, self._objects, self._proxy = parts.store.channel_admin, objects, proxy
        self._sweep_reason = "dropped"

    def open(self, request: m.Open, pending: PendingRequest, now: float) -> m.Port:
        session = pending.session
        session.has_transient_handles = True
        member_id = (member := self._channels.open(session.id, request, now)).id
        session.remember(request.id, lambda now: self._leave(session, member_id, now))
        return self._port(session, member)

    def join(self, request: m.Join, pending: PendingRequest, now: float) -> m.Port:
        self._channels.join(member := self._member(pending))
        return self._port(pending.session, member)

    def leave(self, request: m.Leave, pending: PendingRequest, now: float) -> m.Done:
        self._leave(pending.session, request.channel, now)
        return m.Done()

    def await_groups(self, request: m.AwaitGroups, pending: PendingRequest, now: float) -> m.Done:
        channels = self._channels
        if (found := channels.count_groups(self._member(pending))) < request.count:
            why = f"the channel has {found} of {request.count} groups"
            raise Unmet(why, lambda: channels.version, channels.version)
        return m.Done()

    def finish(self, request: m.Finish, pending: PendingRequest, now: float) -> m.Done:
        self._admin.finish(self._member(pending).channel.id)
        return m.Done()

    def delete(self, request: m.Delete, pending: PendingRequest, now: float) -> m.Done:
        self._channels.delete(self._member(pending).channel.name)
        self.sweep(now)
        return m.Done()

    def list(
        self, request: m.ListChannels, pending: PendingRequest, now: float
    ) -> m.ChannelListing:
        return m.ChannelListing(self._channels.listing(now))

    # For the service

    def release(self, session: Session, may_be_alive: bool, now: float) -> None:
        """It has gone: end its part in every channel and call."""
        if not session.has_transient_handles:
            return
        self._proxy.end_all(session, now)
        self._channels.leave_all(session.id, may_be_alive, now)
        self._admin.after_death(session.id)
        self.sweep(now)

    def poll(self, now: float) -> None:
        if self._channels.expire(now):
            self.sweep(now, "orphaned")
        elif self._admin.is_sweeping:
            self._sweep_slice(now)

    def sweep(self, now: float, reason: str = "dropped") -> None:
        """Close the items that nobody will get. In a large table, `poll` does the rest."""
        self._sweep_reason = reason
        self._admin.begin_sweep()
        self._sweep_slice(now)

    def _sweep_slice(self, now: float) -> None:
        self._store.follower.catch_up()
        for handle in self._admin.unreachable():
            if not self._admin.give_back(handle):
                self._objects.close_handle(handle, self._sweep_reason, NOBODY, now)

    def _member(self, pending: PendingRequest) -> Member:
        return self._channels.member(pending.session.id, pending.request.channel)

    def _port(self, session: Session, member: Member) -> m.Port:
        port = self._channels.port(member)
        return port if session.area is not None else m.Port(port.channel, port.depth, port.overflow)

    def _leave(self, session: Session, member_id: int, now: float) -> None:
        if self._channels.leave(session.id, member_id, now):
            self.sweep(now)
