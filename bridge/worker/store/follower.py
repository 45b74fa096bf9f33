"""Follows what clients do to the table, and reclaims the blocks that nothing holds."""

from dataclasses import dataclass, field

from bridge._native import Allocator, EventBatch, HandleIndex
from bridge.worker.store.devices import Devices
from bridge.worker.store.waits import Extent


@dataclass(slots=True)
class Polled:
    freed: list[Extent] = field(default_factory=list)
    events: list[EventBatch] = field(default_factory=list)
    left: list[int] = field(default_factory=list)  # areas whose client has disconnected
    active: bool = False


class Follower:
    def __init__(self, index: HandleIndex, allocator: Allocator, devices: Devices) -> None:
        self._index, self._allocator, self._devices = index, allocator, devices
        self._unreported, self._with_events = Polled(), False
        self.polled_at = 0.0

    def poll(self, now: float, with_events: bool) -> Polled:
        """Drain every event ring, and reclaim."""
        self._with_events, self.polled_at = with_events, now
        self.catch_up()
        self.reclaim()
        self._devices.poll(now)
        polled, self._unreported = self._unreported, Polled()
        return polled

    @property
    def has_work(self) -> bool:
        return self._index.has_work or self._unreported.active or bool(self._unreported.left)

    def catch_up(self) -> None:
        """Drain every event ring. The next `poll` reports what was in them."""
        active, left, events = self._index.drain(self.polled_at, self._with_events)
        self._unreported.active |= active
        self._unreported.left += left
        if events:
            self._unreported.events.append(events)

    def reclaim(self) -> None:
        if not self._index.scan():
            return
        self.catch_up()  # `handle_index.hpp` says why
        freed = self._index.reclaim(self.polled_at)
        self._unreported.freed += freed
        self._unreported.active = True
        for extent in freed if self._devices.in_use else ():
            if not self._allocator.holds(extent):
                self._devices.free(extent, self.polled_at)
