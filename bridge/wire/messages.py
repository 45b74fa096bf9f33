"""Every request and result. `operations` pairs them, and `protocol/` describes them for others.

Unknown fields are ignored, so fields with defaults can be added without a new version.
"""

from typing import Annotated, Any, Literal

import msgspec

from bridge.common.config import Switches
from bridge.ref import Ref
from bridge.wire.descriptor import Form, Kind
from bridge.wire.dtypes import Field
from bridge.wire.limits import (
    MAX_BUFFERS,
    MAX_DEPTH,
    MAX_ERROR_CHARACTERS,
    MAX_SENDERS,
    MAX_SPANS,
    MAX_TRIES,
    MAX_VERSIONS,
    VERSION,
)
from bridge.wire.manifest import Manifest

Count = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]
Seconds = Annotated[float, msgspec.Meta(ge=0)]
Name = Annotated[str, msgspec.Meta(max_length=128)]
SlotCount = Annotated[int, msgspec.Meta(ge=0, le=8192)]
Uuid = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}\Z")]
CallId = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{1,16}\Z")]
ClaimId = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}\Z")]
Depth = Annotated[int, msgspec.Meta(ge=1, le=MAX_DEPTH)]
BufferSizes = Annotated[list[Count], msgspec.Meta(min_length=1, max_length=MAX_BUFFERS)]
CacheId = Annotated[int, msgspec.Meta(ge=0, le=65_535)]
Overflow = Literal["block", "drop_oldest"]


Direction = Literal["export", "import"]
_Time = Annotated[float, msgspec.Meta(ge=0, le=1e11)]  # seconds since the epoch


class Span(msgspec.Struct, array_like=True):
    """A start mark and its end mark."""

    correlation_id: Count
    operation: Direction
    size_bytes: Count
    device: Annotated[str, msgspec.Meta(max_length=32)]
    stream: Count | None
    thread: Count
    start: _Time
    end: _Time


class Request(msgspec.Struct, tag_field="op", tag=str.lower, kw_only=True, omit_defaults=True):
    v: int = VERSION
    id: Count = 0  # echoed in the reply
    token: Name = ""  # an attached client's
    session: Name = ""  # chosen by an unattached client, to keep one lease across sockets
    pid: Count = 0  # an unattached client's, for display only
    rank: Annotated[int, msgspec.Meta(ge=-1, lt=1 << 31)] = -1  # and its place in a job
    retry: Name = ""  # if it was sent before, with this `id`: the worker's `arena`


class Hello(Request):
    stays: bool = False  # it is a new client, which may be turned away
    process: Count = 0  # the caller's key, for `Welcome.sees_process`


class Ping(Request):
    """Renews a lease. Like any request, it also empties the caller's ring."""

    process: Count = 0  # the key of the caller's process, whose handles are no orphans yet


class Bye(Request):
    """Ends a lease at once."""

    process: Count = 0  # the key of the caller's process, if that lives on


class Stop(Request):
    """Makes the worker exit. The reply comes once it has saved its durable groups."""

    force: bool = False  # even if their items cannot be saved


class Retire(Request):
    """Stops a default worker of another build, unless that would lose or disturb anything."""

    build: Name  # the caller's


class GetStats(Request, tag="stats"):
    pass


class List(Request):
    """The open handles whose id sorts after `after`."""

    after: Name = ""
    limit: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = 1000
    largest: bool = False  # the largest of them all, in place of the first


class ListPinned(Request, tag="pinned"):
    """The largest of the blocks that no handle has, and that views or arrays keep in use."""

    limit: Count = 1000


class GetActivity(Request, tag="activity"):
    """The worker then counts transfers for `keep_s`."""

    keep_s: Annotated[float, msgspec.Meta(ge=0, le=86_400)] = 10


class Loan(Request):
    """Borrows blocks with `size_bytes` in all. Either all of them are lent, or none."""

    kind: Kind
    size_bytes: Count
    staged: bool = False
    wait_s: Seconds | None = 0
    gpu: Uuid | None = None
    buffers: BufferSizes | None = None  # if there are several


class GetSegment(Request, tag="segment"):
    """For a client that pins a block in it."""

    segment: Count


class Download(Request):
    """Borrows a host block with a copy of the bytes that a handle has on GPUs."""

    ref: str
    reason: Name
    wait_s: Seconds | None
    correlation_id: Count
    marks: bool


class Marks(Request):
    """For the worker to publish."""

    spans: Annotated[list[Span], msgspec.Meta(max_length=MAX_SPANS)]
    lost: Annotated[int, msgspec.Meta(ge=0, le=1 << 32)] = 0


class Rebuilt(Request):
    """Opening a handle has copied much of it into the caller's own memory."""

    ref: Name
    layout: Annotated[bytes, msgspec.Meta(max_length=MAX_ERROR_CHARACTERS)]  # it may have closed
    shared_bytes: Count
    copied_bytes: Count
    part: Annotated[str, msgspec.Meta(max_length=MAX_ERROR_CHARACTERS)]  # the largest
    remedy: Annotated[str, msgspec.Meta(max_length=MAX_ERROR_CHARACTERS)]
    duration_s: Seconds = 0
    correlation_id: Count = 0


class Home(msgspec.Struct):
    """The GPU that a tensor belongs on."""

    device: Annotated[str, msgspec.Meta(pattern=r"^(cuda|rocm):[0-9]{1,6}\Z")]
    uuid: Uuid


class Reserve(Request):
    """Borrows slots."""

    slots: SlotCount


class Export(Request):
    """Starts an inline export, with its first piece or none."""

    kind: Kind = "dlpack"
    dtype: Name | None = None
    shape: tuple[Count, ...] | None = None
    size_bytes: Count | None = None
    fields: tuple[Field, ...] | None = None
    form: Form = "table"
    owner: str = "external"
    metadata: dict[str, Any] = {}
    ttl_s: Seconds | None = None
    wait_s: Seconds | None = 0
    reason: Name = "not_attached"
    home: Home | None = None
    framework: Name | None = None
    correlation_id: Count = 0
    marks: bool = True
    name: str | None = None
    transient: bool = False  # for `Send` or `Answer`
    buffers: BufferSizes | None = None  # of a tree that is to be stored in several blocks
    persist: bool | None = None  # None if the name is to stay as it is, persisted or not
    cache: CacheId = 0  # that it is to be an entry of, if it has a `key`
    key: str | int | None = None
    python_type: Name | None = None  # these two are for display, as in a `Layout`
    rebuilt_bytes: Count | None = None


class Write(Request):
    """The next piece of an export."""

    transfer: Count
    offset: Count


class Import(Request):
    """Starts an inline import. Its result comes with the first piece."""

    ref: str
    kind: Kind | None = None
    take: bool = False
    piece_bytes: Annotated[int, msgspec.Meta(ge=1)] | None = None
    reason: Name = "not_attached"
    wait_s: Seconds | None = 30  # for a handle on a GPU
    correlation_id: Count = 0
    marks: bool = True


class Read(Request):
    """Asks for the next piece of an import."""

    transfer: Count
    offset: Count


class Close(Request):
    ref: str
    take: bool = False  # fail unless this request is the one that closes it
    describe: bool = False  # have `Closed` say what it was
    unused: bool = False  # only if it is the caller's transient handle, not yet sent or named
    unreferenced: bool = False  # because its only ref has been dropped


class Cancel(Request):
    """Undoes a request whose reply the caller will never read, or abandons a transfer."""

    request: Count | None = None
    transfer: Count | None = None
    call: CallId | None = None


class Lookup(Request):
    name: str
    newer_than: str = ""
    wait_s: Seconds | None = 0


class Publish(Request):
    """Gives a handle that an attached client has sealed the name in its details."""

    ref: Name
    persist: bool | None = None  # as in `Export`


class ListNames(Request, tag="names"):
    """The names with that prefix that sort after `after`."""

    prefix: str = ""
    after: str = ""


class Restore(Request):
    """Brings a spilled handle back. The reply may come before it is, and then ask again."""

    ref: Name
    wait_s: Seconds | None = 0  # for room


class Lock(Request):
    """Takes a lock. With `stay`, a `ticket` that times out keeps its place until `Unlock`."""

    name: str
    ticket: Count  # random, and new for each time that the lock is wanted
    scope: Name = ""
    stay: bool = False
    wait_s: Seconds | None = 0


class Unlock(Request):
    """Gives up a lock, or a place in its queue."""

    ticket: Count


class OpenCache(Request, tag="cache"):
    """Describes a cache, which is made if need be."""

    name: str
    max_bytes: Annotated[int, msgspec.Meta(ge=1, le=1 << 45)] | None = None
    ttl_s: Seconds | None = None  # infinite, to take the limit away


class ListCaches(Request, tag="caches"):
    pass


class FindKey(Request, tag="find"):
    cache: CacheId
    key: str | int
    use: bool = True  # count it as a hit or a miss, and keep the entry for longer


class EraseKey(Request, tag="erase"):
    cache: CacheId
    key: str | int


class ListKeys(Request, tag="keys"):
    cache: CacheId
    cursor: Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)] = 0
    versions: bool = False  # also those that have no entry, but versions of a built value


class SetDefault(Request, tag="set_default"):
    """Makes a transient handle of the caller's the key's entry, unless the key has one."""

    cache: CacheId
    key: str | int
    ref: Name


class Shelf(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where the versions of one built value are."""

    key: str | int
    cache: CacheId | None = None  # None for the versions of a name
    name: str | None = None  # that is to have the latest version
    has_entry: bool = False  # the key's entry is to be the latest version


class Build(Request):
    """Takes the turn to build a value, or else waits until its builder is done."""

    lock: Name
    ticket: Count  # as for a lock. `Keep` or `Unlock` ends the turn.
    label: Annotated[str, msgspec.Meta(max_length=1024)]  # for errors
    family: Name = ""  # builds of one family explain each other
    within: Annotated[list[Count], msgspec.Meta(max_length=4096)] = []  # the caller's own turns
    wait_s: Seconds | None = 0


class Keep(Request):
    """Makes a transient handle of the caller's the latest version of a built value."""

    shelf: Shelf
    ref: Name
    manifest: Manifest
    ticket: Count = 0
    family: Name = ""
    reason: Annotated[str, msgspec.Meta(max_length=MAX_ERROR_CHARACTERS)] = ""
    replaces: Annotated[list[Name], msgspec.Meta(max_length=MAX_VERSIONS + 1)] = []
    persist: bool | None = None  # as in `Export`


class Use(Request):
    """Counts a hit on a version, or with no `ref` a miss."""

    shelf: Shelf
    ref: Name | None = None
    to_front: bool = False  # make it the latest version
    persist: bool | None = None


class ListVersions(Request, tag="versions"):
    shelf: Shelf


class ListBuilt(Request, tag="built"):
    """The built values that have names, and then the largest of those in caches."""

    limit: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = 1000


class Open(Request):
    """Opens a channel, which is made if need be."""

    name: str
    group: str | None = None
    depth: Depth | None = None
    overflow: Overflow | None = None
    durable: bool = False
    senders: Annotated[int, msgspec.Meta(ge=1, le=MAX_SENDERS)] | None = None
    max_tries: Annotated[int, msgspec.Meta(ge=1, le=MAX_TRIES)] | None = None


class Join(Request):
    """Makes the caller a receiver, as its first `Receive` would."""

    channel: Count


class Leave(Request):
    channel: Count


class Finish(Request):
    channel: Count


class Reopen(Request):
    """For a client that has found its channel finished: begins a new run, if that one is over."""

    channel: Count
    receives: bool = False


class Delete(Request):
    channel: Count


class DeleteGroup(Request, tag="delete_group"):
    channel: Count


class GetChannel(Request, tag="channel"):
    channel: Count


class Acknowledge(Request, tag="ack"):
    claim: ClaimId


class Requeue(Request):
    """Says that a claimed item has failed, and is for the next receiver."""

    claim: ClaimId


class AwaitGroups(Request, tag="groups"):
    channel: Count
    count: Count
    wait_s: Seconds | None = 0


class Send(Request):
    """Queues a transient handle of the caller's."""

    channel: Count
    ref: Name
    request: bool = False
    wait_s: Seconds | None = 0


class Receive(Request):
    """Takes a channel's next item, or the reply to a call. Answered as `Import` is."""

    channel: Count = 0
    call: CallId | None = None
    serve: bool = False  # take on a request's call too
    keep: bool = False  # keep it until `Release`, so that a retry gets the same item
    wait_s: Seconds | None = 0
    piece_bytes: Annotated[int, msgspec.Meta(ge=1)] | None = None
    reason: Name = "not_attached"
    correlation_id: Count = 0
    marks: bool = True
    claim: bool = False  # hold it until `Acknowledge` or `Requeue`


class Release(Request):
    receipt: Name
    take: bool = False  # fail if the item has gone to another receiver instead


class GiveBack(Request, tag="give_back"):
    """Returns an item to the caller's group: by its receipt, or as a new transient handle."""

    channel: Count
    ref: Name
    set_aside: bool = False  # give it a name instead, since it cannot be opened


class Answer(Request, tag="reply"):
    """Ends a call with a transient handle, with an error, or else with no reply."""

    call: CallId
    ref: Name | None = None
    error: Annotated[str, msgspec.Meta(max_length=MAX_ERROR_CHARACTERS)] | None = None


class ListChannels(Request, tag="channels"):
    pass


class Done(msgspec.Struct):
    """The result of a request that has nothing to tell."""


class Welcome(msgspec.Struct):
    version: int
    pid: int
    arena: str
    capacity_bytes: int
    max_bytes: int
    max_frame_bytes: int
    lease_s: float
    switches: Switches
    telemetry: str
    device_max_bytes: int | None = None
    listen: str | None = None
    has_data_dir: bool = False
    release: str = ""
    uptime_s: float = 0.0  # of the service
    restarts: int = 0
    sees_process: bool = False  # it can tell when the caller's process ends
    settings: dict[str, Any] = {}  # its own, for a local caller
    keeps_versions: bool = False  # it has the requests about built values


class Pong(msgspec.Struct, omit_defaults=True):
    keeps_handles: bool = False  # of that process's clients that have gone


class DiskStats(msgspec.Struct, frozen=True):
    """What the worker keeps in its `data_dir`."""

    used_bytes: int
    capacity_bytes: int
    spilled_bytes: int  # of data that is only on disk
    persisted_bytes: int
    persisted: int  # names


class CacheStats(msgspec.Struct, frozen=True):
    """One cache's totals, over all processes."""

    name: str
    cache: int  # stands for it in requests
    max_bytes: int
    entries: int
    used_bytes: int
    hits: int
    misses: int
    evictions: int
    versions: int = 0  # of built values, beside the `entries`
    ttl_s: float | None = None


class DeviceStats(msgspec.Struct, frozen=True):
    """The worker's arena on one GPU."""

    device: str  # as the worker numbers it
    uuid: str
    used_bytes: int
    reserved_bytes: int  # taken from the driver
    capacity_bytes: int


class Stats(msgspec.Struct, frozen=True, omit_defaults=True):
    """The worker's totals. The bytes are the host arena's."""

    handles: int
    used_bytes: int
    capacity_bytes: int
    clients: int
    devices: tuple[DeviceStats, ...] = ()
    disk: DiskStats | None = None
    cached_bytes: int = 0  # of `used_bytes`. The entries of caches are not among the `handles`.


class Holder(msgspec.Struct):
    """What one client holds, and has moved while the worker counted."""

    client: int  # zero for those that have gone
    pid: int | None
    remote: bool
    handles: int
    handle_bytes: int
    pinned_bytes: int
    transfers: int
    copied_bytes: int
    moved_bytes: int = 0


class Activity(msgspec.Struct):
    since_s: float  # when the counts began, on the clock of `clock_s`
    clock_s: float
    transfers: int
    moved_bytes: int
    copied_bytes: int
    latency: list[tuple[int, int]]  # the most nanoseconds in a bucket, and its count
    fallbacks: dict[str, int]  # since the worker started
    holders: list[Holder]
    waiting: int = 0  # requests that wait in the worker
    saved_bytes: int | None = None  # that a copy for each process of what it holds would add


class Closed(msgspec.Struct, omit_defaults=True):
    ref: Ref | None = None
    name: str | None = None


class Entry(msgspec.Struct):
    ref: Ref
    pid: int | None  # the producer's, while its process lives
    expires_in_s: float | None
    name: str | None = None
    spilled: bool = False
    persisted: bool = False
    channel: str | None = None  # that it is an item of
    python_type: str | None = None
    shared_bytes: int | None = None  # that a reader uses in place


class Listing(msgspec.Struct):
    entries: list[Entry]
    more: bool


class PinnedBlock(msgspec.Struct):
    """A restart of the worker forgets all but its size and its holders."""

    size_bytes: int
    on_gpu: bool
    pids: list[int]
    age_s: float | None  # since its last handle closed, or else since it was allocated
    ref: str | None  # the id of that handle
    name: str | None
    channel: str | None  # that the handle was an item of


class PinnedListing(msgspec.Struct):
    blocks: list[PinnedBlock]
    count: int  # also of those that are past the limit
    pinned_bytes: int  # of all those in the host arena


class GroupEntry(msgspec.Struct):
    name: str | None
    depth: int
    overflow: Overflow
    queued: int
    receivers: int
    durable: bool = False
    claimed: int = 0
    dropped: int = 0
    redelivered: int = 0
    set_aside: int = 0


class ChannelStats(msgspec.Struct, frozen=True):
    """Of one group, or of them all."""

    queued: int
    claimed: int
    dropped: int
    redelivered: int
    set_aside: int


class ChannelEntry(msgspec.Struct):
    name: str
    opened: int  # how many times it is open
    finished: bool
    expires_in_s: float | None
    groups: list[GroupEntry]
    dropped: int = 0  # also by groups that have ended, and for want of any group


class ChannelReport(msgspec.Struct):
    stats: ChannelStats  # of the caller's group, if it has named one
    full: str  # says which group has no room, if one has none


class ChannelListing(msgspec.Struct):
    channels: list[ChannelEntry]


class Found(msgspec.Struct, omit_defaults=True):
    ref: Ref
    place: int = 0  # for an attached client, the name's in the table
    persisted: bool = False


class NameListing(msgspec.Struct):
    names: list[str]
    more: bool


class Acknowledged(msgspec.Struct):
    was_held: bool


class Unlocked(msgspec.Struct):
    was_held: bool


class CacheListing(msgspec.Struct):
    caches: list[CacheStats]


class FoundKey(msgspec.Struct):
    ref: str | None  # the id of its entry


class Defaulted(msgspec.Struct):
    is_own: bool  # the entry is the caller's value


class LatestBuild(msgspec.Struct):
    parts: bytes  # of its manifest
    pid: int | None  # of its builder, if that is another client and is still connected


class Turn(msgspec.Struct, omit_defaults=True):
    is_granted: bool
    is_building: bool = False  # another is, still
    pid: int | None = None  # of that one
    latest: LatestBuild | None = None


class Kept(msgspec.Struct):
    ref: str  # the id that it has now
    latest: LatestBuild | None  # before this one


class Version(msgspec.Struct, array_like=True):
    ref: str
    details: bytes
    persisted: bool


class VersionListing(msgspec.Struct):
    front: Version | None
    behind: list[Version]


class BuiltEntry(msgspec.Struct):
    ref: Ref
    function: str
    age_s: float
    unused_s: float | None  # None if it has not been used since it was read from the disk
    name: str | None = None
    cache: str | None = None
    key: str | int | None = None
    persisted: bool = False
    python_type: str | None = None
    shared_bytes: int | None = None


class BuiltListing(msgspec.Struct):
    entries: list[BuiltEntry]
    more: bool


class Retired(msgspec.Struct):
    is_stopping: bool
    settings: dict[str, Any] = {}  # for the worker that takes its place


class Erased(msgspec.Struct):
    existed: bool


class KeyListing(msgspec.Struct):
    keys: list[str | int]
    cursor: int  # to go on from, or zero at the end


class Port(msgspec.Struct, omit_defaults=True):
    channel: int  # stands for it in this client's requests
    depth: int
    overflow: Overflow
    queue: int = 0  # for an attached client, where it and its group are in the table
    group: int = 0
    is_late: bool = False  # it was opened after it had finished, so `Reopen` may succeed


class Reopened(msgspec.Struct):
    is_open: bool


class Sent(msgspec.Struct, omit_defaults=True):
    call: str | None = None


class Lent(msgspec.Struct, omit_defaults=True):
    block: int = 0
    slots: list[int] = []
    blocks: list[int] = []  # for a loan of several `buffers`


class Segment(msgspec.Struct):
    ipc_handle: bytes
    size_bytes: int
    gpu: str = ""  # its UUID


class Written(msgspec.Struct, omit_defaults=True):
    ref: Ref | None = None  # once the last byte has arrived
    transfer: int = 0


class Opened(msgspec.Struct, omit_defaults=True):
    ref: Ref
    form: Form = "table"
    fields: tuple[Field, ...] | None = None
    transfer: int = 0  # if there are more pieces
    home: Home | None = None
    framework: str | None = None
    call: str | None = None  # a request's, for the receiver that must answer it
    receipt: str | None = None
    name: str | None = None
    claim: str | None = None


class Failure(msgspec.Struct, omit_defaults=True):
    code: str
    message: str
    reason: str = ""
    stored_kind: str = ""
    timed_out: bool = False
    lost: bool = False  # with the reason `left`: it has lost items, as the message says


class Reply(msgspec.Struct, omit_defaults=True):
    id: int
    ok: bool
    result: msgspec.Raw = msgspec.Raw()  # of the type that answers the request
    error: Failure | None = None


class AttachGrant(msgspec.Struct, omit_defaults=True):
    """The one message on an attach socket. Unless it is an error, both segments come with it."""

    area: int = msgspec.field(default=0, name="board")
    session: int = 0
    token: str = ""
    error: Failure | None = None
