"""Events and the worker's totals as Prometheus metrics. Only channels' labels have names."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from bridge.common.policy import known_reason
from bridge.errors import BridgeError
from bridge.telemetry import events
from bridge.telemetry.events import Event
from bridge.wire import listings
from bridge.wire.messages import ChannelEntry, GetStats, Hello, Stats, Welcome
from bridge.wire.transport import Transport

_SECONDS = [round(step * 10.0**power, 9) for power in range(-6, 2) for step in (1, 2.5, 5)]
_BYTES = [1 << power for power in range(10, 36, 2)]
_CLOSES = {"closed", "taken", "replaced", "expired", "orphaned", "dropped"}
_CLOSES |= {"cancelled", "abandoned", "lost", "evicted"}
_ON_DISK = {
    "used_bytes": "In use in data_dir",
    "capacity_bytes": "The most that may be",
    "spilled_bytes": "Of data that is only on disk",
    "persisted_bytes": "Of persisted values",
}


class Metrics:
    def __init__(self, transport: Transport) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(_Totals(transport))
        own: dict[str, Any] = {"namespace": "bridge", "registry": self.registry}
        labels = ("operation", "kind", "route", "device")
        by_operation: dict[str, Any] = own | {"labelnames": ["operation"]}
        self.lost = Counter("events_lost", "Events that this exporter fell behind on", **own)
        self._count = Counter("transfers", "Exports and imports", labels, **own)
        self._moved = Counter("transfer_bytes", "Their size", labels, **own)
        self._copied = Counter("copied_bytes", "The size of those that copied", labels, **own)
        self._fallbacks = Counter("fallbacks", "Fallback copies", ("operation", "reason"), **own)
        self._closes = Counter("closes", "Handles that ended", ("reason",), **own)
        self._builds = Counter("builds", "Values that were built and stored", **own)
        self._disk_count = Counter("disk_moves", "Spills, restores and persists", **by_operation)
        self._disk_bytes = Counter("disk_moved_bytes", "Their size", **by_operation)
        self._seconds = Histogram(
            "transfer_duration_seconds", "The time of a call", buckets=_SECONDS, **by_operation
        )
        self._sizes = Histogram("transfer_size_bytes", "Its size", buckets=_BYTES, **by_operation)
        self._series = cache(lambda metric, *labels: metric.labels(*labels))  # far quicker

    def add(self, event: Event) -> None:
        about, series = event.metadata, self._series
        if event.name == events.CLOSE:
            series(self._closes, about["reason"] if about["reason"] in _CLOSES else "other").inc()
            return
        if event.name in events.IN_CHANNELS:  # the worker counts those
            return
        if event.name == events.BUILD:
            self._builds.inc()
            return
        operation, size_bytes = events.operation_of(event), event.measurements["bytes"]
        if event.name in events.ON_DISK:
            series(self._disk_count, operation).inc()
            series(self._disk_bytes, operation).inc(size_bytes)
            return
        labels = (operation, about["kind"], about["route"], about["device"].partition(":")[0])
        series(self._count, *labels).inc()
        series(self._moved, *labels).inc(size_bytes)
        if events.is_copy(event):
            series(self._copied, *labels).inc(size_bytes)
        if event.name == events.FALLBACK:
            series(self._fallbacks, operation, known_reason(about["reason"])).inc()
        series(self._seconds, operation).observe(event.measurements["duration_ms"] / 1000)
        series(self._sizes, operation).observe(size_bytes)


class _Totals(Collector):
    """Asks the worker at each scrape."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def collect(self) -> Iterator[Metric]:
        try:
            stats = self._transport.ask(GetStats(), Stats)
            restarts = self._transport.ask(Hello(), Welcome).restarts
            channels = listings.all_channels(self._transport)
            caches = listings.all_caches(self._transport)
            pinned_bytes = listings.pinned(self._transport, 0).pinned_bytes
        except BridgeError:
            stats = None
        yield GaugeMetricFamily("bridge_up", "Whether the worker answers", float(bool(stats)))
        if stats is None:
            return
        queued = sum(group.queued for channel in channels for group in channel.groups)
        yield GaugeMetricFamily("bridge_handles", "Open handles", stats.handles)
        yield GaugeMetricFamily("bridge_clients", "Connected clients", stats.clients)
        yield CounterMetricFamily("bridge_restarts", "Of the worker, by its supervisor", restarts)
        yield GaugeMetricFamily("bridge_pinned_bytes", "In use, but by no handle", pinned_bytes)
        yield GaugeMetricFamily("bridge_channels", "Channels", len(channels))
        yield GaugeMetricFamily("bridge_channel_items", "Items queued, over all groups", queued)
        for field, meaning in (("used_bytes", "In use"), ("capacity_bytes", "The arena's size")):
            gauge = GaugeMetricFamily(f"bridge_arena_{field}", meaning, labels=["device"])
            gauge.add_metric(["cpu"], getattr(stats, field))
            for gpu in stats.devices:
                gauge.add_metric([gpu.device], getattr(gpu, field))
            yield gauge
        yield from _of_groups(channels)
        for field, meaning in _ON_DISK.items() if stats.disk else ():
            yield GaugeMetricFamily(f"bridge_disk_{field}", meaning, getattr(stats.disk, field))
        for field in ("entries", "used_bytes", "hits", "misses", "evictions"):
            family = (
                GaugeMetricFamily if field in ("entries", "used_bytes") else CounterMetricFamily
            )
            total = sum(getattr(own, field) for own in caches)
            yield family(f"bridge_cache_{field}", "Over all caches", total)


def _of_groups(channels: list[ChannelEntry]) -> Iterator[Metric]:
    for family, fields in (
        (GaugeMetricFamily, ("queued", "claimed", "depth", "receivers")),
        (CounterMetricFamily, ("dropped", "redelivered", "set_aside")),
    ):
        for field in fields:
            metric = family(f"bridge_group_{field}", "Of one group", labels=["channel", "group"])
            for channel in channels:
                for group in channel.groups:
                    metric.add_metric([channel.name, group.name or ""], getattr(group, field))
            yield metric
    meaning = "Items lost by any group, or for want of one"
    dropped = CounterMetricFamily("bridge_channel_dropped", meaning, labels=["channel"])
    for channel in channels:
        dropped.add_metric([channel.name], channel.dropped)
    yield dropped
