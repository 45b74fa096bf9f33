"""Polls a worker, without starting one or counting as its client."""

import time
from collections import Counter, defaultdict

from bridge.common.endpoint import Address, Remote
from bridge.monitor.model import Holding, Rates, Worker
from bridge.wire import listings
from bridge.wire import messages as m
from bridge.wire.transport import Transport

_PERCENTILES = (50, 90, 99)
_LISTED = 100  # handles, and pinned blocks
# Counting a large table holds the worker up, so after a slow answer the next ones are skipped.
_SLOW_S, _REST_FACTOR, _MOST_REST_S = 0.1, 20, 10.0


class WorkerSource:
    def __init__(self, address: Address, interval_s: float) -> None:
        self._transport = Transport(address, 0)
        self._keep_s = 3 * interval_s + 2 * _MOST_REST_S
        self._activity: m.Activity | None = None
        self._state: Worker | None = None
        self._rest_until = 0.0

    def read(self) -> Worker:
        if self._state and time.monotonic() < self._rest_until:
            return self._state
        call, address = self._transport.ask, self._transport.endpoint
        welcome, started = call(m.Hello(), m.Welcome), time.monotonic()
        activity = call(m.GetActivity(self._keep_s), m.Activity)
        largest = call(m.List(limit=_LISTED, largest=True), m.Listing).entries
        before, self._activity = self._activity, activity
        if before and before.since_s != activity.since_s:  # it has started counting afresh
            before = None
        if before and (took_s := time.monotonic() - started) > _SLOW_S:
            self._rest_until = started + min(_REST_FACTOR * took_s, _MOST_REST_S)
        self._state = Worker(
            address.url,
            welcome.pid,
            isinstance(address, Remote),
            call(m.GetStats(), m.Stats),
            _rates(before, activity) if before else None,
            activity.fallbacks,
            listings.all_channels(self._transport),
            _holdings(before, activity),
            welcome.release,
            welcome.uptime_s,
            welcome.restarts,
            largest,
            listings.pinned(self._transport, _LISTED),
            activity.saved_bytes,
        )
        return self._state

    def close(self) -> None:
        self._transport.close()


def _rates(before: m.Activity, now: m.Activity) -> Rates:
    elapsed_s = now.clock_s - before.clock_s
    buckets = Counter(dict(now.latency)) - Counter(dict(before.latency))
    latency_ms: dict[str, float] = {}
    seen, total = 0, buckets.total()
    for bound_ns, count in sorted(buckets.items()):
        seen += count
        for percentile in _PERCENTILES:
            if 100 * seen >= percentile * total:
                latency_ms.setdefault(f"p{percentile}", bound_ns / 1e6)
    return Rates(
        (now.transfers - before.transfers) / elapsed_s,
        (now.moved_bytes - before.moved_bytes) / elapsed_s,
        (now.copied_bytes - before.copied_bytes) / elapsed_s,
        latency_ms,
    )


def _holdings(before: m.Activity | None, now: m.Activity) -> list[Holding]:
    """A process may have several clients."""
    earlier = {holder.client: holder for holder in before.holders} if before else {}
    per_s = 1 / (now.clock_s - before.clock_s) if before else 0

    def rate(holders: list[m.Holder], field: str) -> float:
        counts = (getattr(h, field) - getattr(earlier.get(h.client), field, 0) for h in holders)
        return float(sum(counts) * per_s)

    by_process = defaultdict(list)
    for holder in now.holders:
        by_process[holder.pid, holder.remote, not holder.client].append(holder)
    return [
        Holding(
            *process,
            sum(holder.handles for holder in holders),
            sum(holder.handle_bytes for holder in holders),
            sum(holder.pinned_bytes for holder in holders),
            rate(holders, "copied_bytes"),
            rate(holders, "moved_bytes"),
            rate(holders, "transfers"),
        )
        for process, holders in by_process.items()
    ]
