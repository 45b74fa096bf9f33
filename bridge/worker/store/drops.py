"""Counts and publishes what the worker takes from a channel's groups."""

from collections.abc import Mapping

from bridge._native import channel_number, group_key, now_ns
from bridge.telemetry import events
from bridge.telemetry.events import NOBODY
from bridge.telemetry.publisher import Publisher
from bridge.worker.store.store import Store

_MOST_EVENTS = 2048  # for one backlog, so that requests are not held up
_NAMED_GROUPS = 1 << 17  # twice as many as there can be, since an event may outlast its group


class Drops:
    def __init__(self, store: Store, publisher: Publisher) -> None:
        self._store, self._publisher = store, publisher

    def name(self, channel_id: int, group_id: int, channel: str, group: str | None) -> None:
        """For the events of clients, which have only numbers."""
        known, key = self._publisher.groups, group_key(channel_id, group_id)
        self._publisher.channels[channel_number(channel_id)] = channel
        known.pop(key, None)
        known[key] = channel, group
        if len(known) > _NAMED_GROUPS:
            del known[next(iter(known))]

    def lose(
        self, channel_id: int, group_id: int, channel: str, group: str | None, reason: str
    ) -> int:
        """Call it before the group goes. Gives the number of its items."""
        admin, about = self._store.channel_admin, events.about_drop(channel, group, reason)
        items = admin.queued(channel_id, group_id)
        admin.add_dropped(channel_id, len(items))
        for handle in items[:_MOST_EVENTS] if self._publisher.wanted else ():
            self.publish(events.DROP, handle, about)
        self._publisher.skip(len(items[_MOST_EVENTS:]))
        return len(items)

    def publish(self, name: str, handle: int, about: Mapping[str, object]) -> None:
        if described := self._store.handles.describe(handle):
            self._publisher.publish(name, handle, described[0], NOBODY, now_ns(), **about)
