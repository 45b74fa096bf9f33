"""Stops the service, unless that would lose the items of a durable group."""

from typing import TYPE_CHECKING

import msgspec

from bridge.errors import BadRequest, BridgeError, StorageError
from bridge.wire import messages as m
from bridge.wire.release import build_id
from bridge.worker.guard import log
from bridge.worker.handlers.claims import ClaimHandlers
from bridge.worker.handlers.parts import Parts
from bridge.worker.recovery.journal import Counter
from bridge.worker.registry.changes import Change
from bridge.worker.store.channel_records import Channel, Group
from bridge.worker.store.wait_queue import PendingRequest, WaitQueue

if TYPE_CHECKING:
    from bridge.worker.backlogs import Backlogs


class StoppingHandlers:
    def __init__(self, parts: Parts, wait_queue: WaitQueue, claims: ClaimHandlers) -> None:
        self._parts = parts
        self._wait_queue = wait_queue
        self._saving: Change[m.Done] = Change(value=m.Done())
        self._is_forced = False
        self.is_stopping = bool(parts.journal.counters[Counter.STOPPING])
        self.backlogs: Backlogs | None = None
        if parts.disk:
            from bridge.worker import backlogs  # most workers need none of what it loads

            self.backlogs = backlogs.Backlogs(parts, claims, parts.disk)

    def stop(self, request: m.Stop, pending: PendingRequest, now: float) -> m.Done:
        if not request.force:
            self._check_nothing_is_lost()
        self._is_forced = request.force
        self.is_stopping = True
        return pending.resume_with(self._saving.result)

    def retire(self, request: m.Retire, pending: PendingRequest, now: float) -> m.Retired:
        settings = self._parts.settings
        is_on_demand = settings.idle_exit_s is not None
        if request.build == build_id() or not is_on_demand or self._is_needed():
            return m.Retired(False)
        self.is_stopping = True
        return m.Retired(True, msgspec.structs.asdict(settings))

    def _is_needed(self) -> bool:
        """Whether it has a client, or anything that is neither built nor on disk."""
        parts = self._parts
        sessions = parts.sessions
        if sessions.count() or sessions.has_views() or parts.publisher.wanted:
            return True
        built = [own for own in parts.names.built() if not parts.registry.is_persisted(own)]
        published = len(parts.store.index) - parts.registry.count_persisted() - len(built)
        return bool(published or len(parts.channels) or parts.caches.has_published())

    def finish(self, now: float) -> None:
        """Once the loop has ended. Raises if some durable items could not be saved."""
        self._wait_queue.drop(lambda pending: not isinstance(pending.request, m.Stop))
        for channel, group, count in self._waiting():
            if not (self.backlogs and channel.is_durable_group(group)):
                log.warning("stopping with %s", _describe(channel, group, count))
        try:
            if self.backlogs:
                self.backlogs.save(now)
        except BridgeError as error:
            if not self._is_forced:
                self._saving.error = StorageError(f"some durable items are lost: {error}")
        self._saving.is_done = True
        self._wait_queue.retry(False, now)
        self._saving.result()

    def _check_nothing_is_lost(self) -> None:
        durable = [own for own in self._waiting() if own[0].is_durable_group(own[1])]
        if not durable:
            return None
        cause = "The worker has no data_dir to keep them in"
        if self.backlogs:
            try:
                return self.backlogs.check_room()
            except StorageError as error:
                cause = str(error)
        lost = "; ".join(_describe(*own) for own in durable)
        raise BadRequest(f"stopping would lose {lost}. {cause}. Say --force to stop anyway")

    def _waiting(self) -> list[tuple[Channel, Group, int]]:
        """The groups that have items, whether queued or claimed."""
        admin = self._parts.store.channel_admin
        held = [(item.channel, item.group) for item in admin.held()]
        counted = (
            (channel, own, len(admin.queued(channel.id, own.id)) + held.count((channel.id, own.id)))
            for channel in self._parts.channels.all()
            for own in channel.groups.values()
        )
        return [own for own in counted if own[2]]


def _describe(channel: Channel, group: Group, count: int) -> str:
    return f"{count} items for {group} of channel {channel.name!r}"
