"""Ends claims: by an acknowledgement, by a new try, or by setting the item aside."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from bridge._native import HeldItem
from bridge.errors import CapacityExceeded
from bridge.ref import MAX_NAME_CHARACTERS, format_claim, parse_claim
from bridge.telemetry import events
from bridge.telemetry.events import NOBODY
from bridge.wire import messages as m
from bridge.wire.descriptor import encode
from bridge.worker.handlers.objects import ObjectHandlers
from bridge.worker.handlers.parts import Parts
from bridge.worker.sessions import Session
from bridge.worker.store.channel_records import Channel, Group
from bridge.worker.store.wait_queue import PendingRequest


class ClaimHandlers:
    def __init__(self, parts: Parts, objects: ObjectHandlers) -> None:
        self._store, self._channels, self._objects = parts.store, parts.channels, objects
        self._admin, self._session = parts.store.channel_admin, parts.store.handles.session

    def acknowledge(
        self, request: m.Acknowledge, pending: PendingRequest, now: float
    ) -> m.Acknowledged:
        session = pending.session
        was_held = self._session.acknowledge(*parse_claim(request.claim), session.id)
        return m.Acknowledged(was_held or bool(request.retry and not session.former_id))

    def requeue(self, request: m.Requeue, pending: PendingRequest, now: float) -> m.Done:
        meant = parse_claim(request.claim)
        for item in self._held_by(pending.session.id):
            if (item.channel, item.claim) == meant:
                self._fail(item, now)
        return m.Done()

    # For other handlers, and for recovery

    def of_request(self, session: Session, request_id: int) -> HeldItem | None:
        """What an earlier copy of that request has claimed."""
        return next((i for i in self._held_by(session.id) if i.request == request_id), None)

    def allow_cancel(
        self, session: Session, request_id: int, claim: str
    ) -> Callable[[float], None]:
        """Gives the way to undo the request. That does not count as a try."""
        session.remember(request_id, undo := partial(self._give_back, session.id, claim))
        return undo

    def end_all(self, session_id: int, has_ended: bool, now: float) -> None:
        """Unless it `has_ended`, one of its threads may still be in the middle of a claim."""
        if has_ended:
            self._admin.decide_claims(session_id)
        for item in self._held_by(session_id):
            self._fail(item, now)

    def recover(self, sessions: dict[int, Session], now: float) -> None:
        for item in self._admin.held():
            holder = next((own for own in sessions.values() if item.is_of(own.id)), None)
            if item.is_of(0):  # the last worker had passed it on, or else a receipt would have it
                self._session.acknowledge(item.channel, item.claim, 0)
            elif holder is None:
                self._fail(item, now)
            elif holder.area is None:
                self.allow_cancel(holder, item.request, format_claim(item.channel, item.claim))

    def _held_by(self, session_id: int) -> list[HeldItem]:
        return [item for item in self._admin.held() if item.is_of(session_id)]

    def _give_back(self, session_id: int, claim: str, now: float) -> None:
        for item in self._held_by(session_id):
            if (item.channel, item.claim) == parse_claim(claim):
                self._admin.return_claim(item, False)

    def _fail(self, item: HeldItem, now: float) -> None:
        channel = next(own for own in self._channels.all() if own.id == item.channel)
        if (
            group := next((g for g in channel.groups.values() if g.id == item.group), None)
        ) is None:
            self._session.acknowledge(item.channel, item.claim, item.session)
            return
        is_spent = item.failures + 1 >= channel.max_tries(group)
        if is_set_aside := is_spent and self._set_aside(item, channel, group, now):
            self._session.acknowledge(item.channel, item.claim, item.session)
        else:
            self._admin.return_claim(item, True)
        for counts in (channel.counts, group.counts):
            counts.set_aside += is_set_aside
            counts.redelivered += not is_set_aside
        self._channels.save(channel)

    def _set_aside(self, item: HeldItem, channel: Channel, group: Group, now: float) -> bool:
        """Gives its data a name, which is the same if the next worker has to do this again."""
        ending = f"/{self._store.ids.format(item.handle)[16:]}"
        place = "/".join(filter(None, ("set-aside", channel.name, group.name)))
        name = place[: MAX_NAME_CHARACTERS - len(ending)] + ending
        if (described := self._store.handles.describe(item.handle)) is None:
            return False
        with suppress(CapacityExceeded):  # it then goes on being tried, and is not lost
            layout = encode(replace(described[0], name=name, persist=False))
            if handle := self._admin.duplicate(item.handle, layout, now):
                self._objects.give_name(NOBODY, handle, now)
                about = {"channel": channel.name, "group": group.name, "tries": item.failures + 1}
                self._channels.drops.publish(events.SET_ASIDE, handle, about)
                return True
        return False
