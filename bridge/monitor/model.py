"""One moment's readings. Nothing here changes once it is made, and None means not known."""

from msgspec import Struct

from bridge.wire.messages import ChannelEntry, Entry, PinnedListing, Stats


class Device(Struct, frozen=True):
    id: str  # the probe's name and its own number, such as "nvidia:0"
    name: str
    utilization_percent: float | None = None
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    temperature_c: float | None = None
    power_w: float | None = None


class Use(Struct, frozen=True):
    """One process's use of one device."""

    pid: int
    device: str
    memory_bytes: int | None = None
    utilization_percent: float | None = None


Reading = tuple[Device, list[Use]]


class Host(Struct, frozen=True):
    cpu_percent: float | None
    cpus: int | None
    memory_used_bytes: int
    memory_total_bytes: int
    load: tuple[float, float, float]


class Holding(Struct, frozen=True):
    """One process's part in the bridge."""

    pid: int | None
    is_remote: bool = False
    has_gone: bool = False
    handles: int = 0
    handle_bytes: int = 0
    pinned_bytes: int = 0
    copied_bytes_per_s: float = 0.0
    bytes_per_s: float = 0.0
    transfers_per_s: float = 0.0


class Rates(Struct, frozen=True):
    transfers_per_s: float
    bytes_per_s: float
    copied_bytes_per_s: float
    latency_ms: dict[str, float]  # by percentile; empty if there were no transfers


class Worker(Struct, frozen=True):
    endpoint: str
    pid: int
    is_remote: bool
    stats: Stats
    rates: Rates | None
    fallbacks: dict[str, int]
    channels: list[ChannelEntry]
    holdings: list[Holding]
    release: str
    uptime_s: float
    restarts: int
    largest: list[Entry]  # of its handles
    pinned: PinnedListing
    saved_bytes: int | None = None


class Process(Struct, frozen=True):
    pid: int | None
    command: str
    user: str | None = None
    cpu_percent: float | None = None
    rss_bytes: int | None = None
    devices: tuple[str, ...] = ()
    device_memory_bytes: int | None = None
    utilization_percent: float | None = None
    handles: int | None = None
    handle_bytes: int | None = None
    pinned_bytes: int | None = None
    copied_bytes_per_s: float | None = None
    bytes_per_s: float | None = None
    transfers_per_s: float | None = None
    private_bytes: int | None = None


class Snapshot(Struct, frozen=True):
    time: float
    host: Host
    bridge: Worker | None
    devices: list[Device]
    processes: list[Process]
    problems: dict[str, str]  # by source
