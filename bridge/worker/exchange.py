"""Answers the requests about names, channels and calls. No sockets, and no clock."""

from typing import Any

import msgspec

from bridge.ref import check_name
from bridge.telemetry.events import NOBODY
from bridge.wire import messages as m
from bridge.worker import reports
from bridge.worker.channels import Channels, Member
from bridge.worker.courier import Courier
from bridge.worker.facts import Facts
from bridge.worker.journal import Journal, Step
from bridge.worker.names import Names
from bridge.worker.sessions import Session
from bridge.worker.store import Store
from bridge.worker.transfers import Transfers
from bridge.worker.waits import Unmet


class Exchange:
    def __init__(
        self,
        store: Store,
        journal: Journal,
        facts: Facts,
        names: Names,
        transfers: Transfers,
        orphan_ttl_s: float | None,
    ) -> None:
        self.channels = Channels(store.queues, facts, orphan_ttl_s)
        self.courier = Courier(store, journal, facts, self.channels, transfers)
        self._sweep_reason = "dropped"
        self._store = store
        self._journal = journal
        self._names = names
        self._transfers = transfers

    def answer(self, session: Session, request: Any, now: float) -> msgspec.Struct:
        channels, queues = self.channels, self._store.queues
        match request:
            case m.Lookup():
                return self._lookup(request)
            case m.Publish():
                self._publish(session, request, now)
            case m.Open():
                session.may_leave_strays = True
                member_id = (member := channels.open(session.id, request, now)).id
                session.remember(request.id, lambda now: self._leave(session, member_id, now))
                return self._port(session, member)
            case m.Leave():
                self._leave(session, request.channel, now)
            case m.Join():
                channels.join(member := channels.member(session.id, request.channel))
                return self._port(session, member)
            case m.AwaitGroups():
                found = channels.count_groups(channels.member(session.id, request.channel))
                if found < request.count:
                    why = f"the channel has {found} of {request.count} groups"
                    raise Unmet(why, lambda: channels.version, channels.version)
            case m.Finish():
                queues.finish(channels.member(session.id, request.channel).channel.ticket)
            case m.Delete():
                channels.delete(channels.member(session.id, request.channel).channel.name)
                self.sweep(now)
            case m.Send():
                return self.courier.send(session, request)
            case m.Answer():
                self.courier.reply(session, request, now)
            case m.Release():
                self.courier.release(session, request, now)
        return m.Done()

    def release(self, session: Session, may_be_alive: bool, now: float) -> None:
        """It has gone: end its part in every channel and call."""
        if not session.may_leave_strays:
            return
        for call in list(session.calls):
            self.courier.hang_up(session, call)
        for receipt in list(session.receipts):
            self.courier.give_back(session, receipt, now)
        self.channels.leave_all(session.id, may_be_alive, now)
        self._store.queues.after_death(session.id)
        self.sweep(now)

    def settle(self, now: float) -> None:
        if self.channels.expire(now):
            self.sweep(now, "orphaned")
        elif self._store.queues.is_sweeping:
            self._sweep_slice(now)

    def sweep(self, now: float, reason: str = "dropped") -> None:
        """Close the items that nobody will get. In a large table, `settle` does the rest."""
        self._sweep_reason = reason
        self._store.queues.begin_sweep()
        self._sweep_slice(now)

    def _sweep_slice(self, now: float) -> None:
        self._store.catch_up(now)
        for handle in self._store.queues.strays():
            if not self._store.queues.give_back(handle):
                self._transfers.close(handle, self._sweep_reason, NOBODY, now)

    def _port(self, session: Session, member: Member) -> m.Port:
        port = self.channels.port(member)
        return (
            port if session.board is not None else m.Port(port.channel, port.depth, port.overflow)
        )

    def _leave(self, session: Session, member_id: int, now: float) -> None:
        if self.channels.leave(session.id, member_id, now):
            self.sweep(now)

    def _lookup(self, request: m.Lookup) -> m.Found:
        handle = self._names.handle_of(name := check_name(request.name, "name"))
        watched = (lambda: self._names.version), self._names.version
        if not handle:
            raise Unmet(f"no handle has the name {name!r}", *watched)
        if (ref := reports.ref_of(self._store, handle)[0]).ref == request.newer_than:
            raise Unmet(f"the name {name!r} has no newer version", *watched)
        return m.Found(ref, self._names.place_of(name) if request.token else 0)

    def _publish(self, session: Session, request: m.Publish, now: float) -> None:
        if self._journal.find(Step.PUBLISH, session.id, request):
            return
        if handle := self._store.own_handle(request.ref, session.id):  # or its `ttl_s` has run out
            self._journal.begin(Step.PUBLISH, session.id, request.id, handle)
            self._journal.end(True)  # the next worker would finish it
            self._transfers.give_name(session.caller, handle, now)
