"""Every request and reply. `protocol/` describes them for other languages.

Unknown fields are ignored, so fields with defaults can be added without a new version.
"""

from typing import Annotated, Any, Literal, get_args

import msgspec

from bridge.config import Switches
from bridge.descriptor import MAX_DETAILS_BYTES, Form, Kind
from bridge.dtypes import Field
from bridge.ref import Ref
from bridge.trace import Span

VERSION = 1
MAX_HEADER_BYTES = MAX_DETAILS_BYTES + (64 << 10)
MAX_SPANS = 1024  # in one request
MAX_DEPTH = 65_536
MAX_GROUPS = 64
MAX_ERROR_CHARACTERS = 4096

Count = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]
Seconds = Annotated[float, msgspec.Meta(ge=0)]
Name = Annotated[str, msgspec.Meta(max_length=128)]
SlotCount = Annotated[int, msgspec.Meta(ge=0, le=8192)]
Uuid = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}\Z")]
CallId = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{1,16}\Z")]
Depth = Annotated[int, msgspec.Meta(ge=1, le=MAX_DEPTH)]
Overflow = Literal["block", "drop_oldest"]


class Request(msgspec.Struct, tag_field="op", tag=str.lower, kw_only=True, omit_defaults=True):
    v: int = VERSION
    id: Count = 0  # echoed in the reply
    token: Name = ""  # an attached client's
    session: Name = ""  # chosen by an unattached client, to keep one lease across sockets
    pid: Count = 0  # an unattached client's, for display only
    rank: Annotated[int, msgspec.Meta(ge=-1, lt=1 << 31)] = -1  # and its place in a job
    retry: Name = ""  # if it was sent before, with this `id`: the worker's `arena`


class Hello(Request):
    """Answered by `Welcome`."""

    stays: bool = False  # it is a new client, which may be turned away


class Ping(Request):
    """Renews a lease. Like any request, it also empties the caller's ring."""


class Bye(Request):
    """Ends a lease at once."""


class Stop(Request):
    """Makes the worker exit."""


class GetStats(Request, tag="stats"):
    """Answered by `Stats`."""


class List(Request):
    """Answered by `Listing`: the open handles whose id sorts after `after`."""

    after: Name = ""
    limit: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = 1000


class GetActivity(Request, tag="activity"):
    """Answered by `Activity`. The worker then counts transfers for `keep_s`."""

    keep_s: Annotated[float, msgspec.Meta(ge=0, le=86_400)] = 10


class Loan(Request):
    """Attached clients only. Answered by `Lent`."""

    kind: Kind
    size_bytes: Count
    staged: bool = False
    wait_s: Seconds | None = 0
    gpu: Uuid | None = None


class GetSegment(Request, tag="segment"):
    """Attached clients only, while they pin a block in it. Answered by `Segment`."""

    segment: Count


class Download(Request):
    """Attached clients only. Answered by `Lent`: a host block with a copy of a GPU handle."""

    ref: str
    reason: Name
    wait_s: Seconds | None
    correlation_id: Count
    marks: bool


class Marks(Request):
    """For the worker to publish."""

    spans: Annotated[list[Span], msgspec.Meta(max_length=MAX_SPANS)]
    lost: Annotated[int, msgspec.Meta(ge=0, le=1 << 32)] = 0


class Home(msgspec.Struct):
    """The GPU that a tensor belongs on."""

    device: Annotated[str, msgspec.Meta(pattern=r"^(cuda|rocm):[0-9]{1,6}\Z")]
    uuid: Uuid


class Reserve(Request):
    """Attached clients only. Answered by `Lent`, with slots and no block."""

    slots: SlotCount


class Export(Request):
    """Starts an inline export, with its first piece or none. Answered by `Written`."""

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


class Write(Request):
    """The next piece of an export. Answered by `Written`."""

    transfer: Count
    offset: Count


class Import(Request):
    """Starts an inline import. Answered by `Opened` and the first piece."""

    ref: str
    kind: Kind | None = None
    take: bool = False
    piece_bytes: Annotated[int, msgspec.Meta(ge=1)] | None = None
    reason: Name = "not_attached"
    wait_s: Seconds | None = 30  # for a handle on a GPU
    correlation_id: Count = 0
    marks: bool = True


class Read(Request):
    """Answered by the next piece of an import."""

    transfer: Count
    offset: Count


class Close(Request):
    """Answered by `Closed`."""

    ref: str
    take: bool = False  # fail unless this request is the one that closes it
    describe: bool = False  # have `Closed` say what it was
    unused: bool = False  # only if it is the caller's transient handle, not yet sent or named


class Cancel(Request):
    """Undoes a request whose reply the caller will never read, or abandons a transfer."""

    request: Count | None = None
    transfer: Count | None = None
    call: CallId | None = None


class Lookup(Request):
    """Answered by `Found`."""

    name: str
    newer_than: str = ""
    wait_s: Seconds | None = 0


class Publish(Request):
    """Gives a handle that an attached client has sealed the name in its details."""

    ref: Name


class Open(Request):
    """Opens a channel, which is made if need be. Answered by `Port`."""

    name: str
    group: str | None = None
    depth: Depth | None = None
    overflow: Overflow | None = None


class Join(Request):
    """Makes the caller a receiver, as its first `Receive` would. Answered by `Port`."""

    channel: Count


class Leave(Request):
    channel: Count


class Finish(Request):
    channel: Count


class Delete(Request):
    channel: Count


class AwaitGroups(Request, tag="groups"):
    channel: Count
    count: Count
    wait_s: Seconds | None = 0


class Send(Request):
    """Queues a transient handle of the caller's. Answered by `Sent`."""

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


class Release(Request):
    receipt: Name
    take: bool = False  # fail if the item has gone to another receiver instead


class Answer(Request, tag="reply"):
    """Ends a call with a transient handle, with an error, or else with no reply."""

    call: CallId
    ref: Name | None = None
    error: Annotated[str, msgspec.Meta(max_length=MAX_ERROR_CHARACTERS)] | None = None


class ListChannels(Request, tag="channels"):
    """Answered by `ChannelListing`."""


AnyRequest = (
    Hello
    | Ping
    | Bye
    | Stop
    | GetStats
    | GetActivity
    | List
    | Loan
    | Reserve
    | GetSegment
    | Download
    | Marks
    | Export
    | Write
    | Import
    | Read
    | Close
    | Cancel
    | Lookup
    | Publish
    | Open
    | Join
    | Leave
    | Finish
    | Delete
    | AwaitGroups
    | Send
    | Receive
    | Release
    | Answer
    | ListChannels
)
OPERATIONS = {request.__struct_config__.tag: request for request in get_args(AnyRequest)}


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


class Closed(msgspec.Struct, omit_defaults=True):
    ref: Ref | None = None
    name: str | None = None


class Entry(msgspec.Struct):
    ref: Ref
    pid: int | None  # the producer's, while it is connected
    expires_in_s: float | None
    name: str | None = None


class Listing(msgspec.Struct):
    entries: list[Entry]
    more: bool


class GroupEntry(msgspec.Struct):
    name: str | None
    depth: int
    overflow: Overflow
    queued: int
    receivers: int


class ChannelEntry(msgspec.Struct):
    name: str
    opened: int  # how many times it is open
    finished: bool
    expires_in_s: float | None
    groups: list[GroupEntry]


class ChannelListing(msgspec.Struct):
    channels: list[ChannelEntry]


class Found(msgspec.Struct, omit_defaults=True):
    ref: Ref
    place: int = 0  # for an attached client, the name's in the table


class Port(msgspec.Struct, omit_defaults=True):
    channel: int  # stands for it in this client's requests
    depth: int
    overflow: Overflow
    queue: int = 0  # for an attached client, where it and its group are in the table
    group: int = 0


class Sent(msgspec.Struct, omit_defaults=True):
    call: str | None = None


class Lent(msgspec.Struct, omit_defaults=True):
    block: int = 0
    slots: list[int] = []


class Segment(msgspec.Struct):
    ipc_handle: bytes
    size_bytes: int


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


class Seat(msgspec.Struct, omit_defaults=True):
    """The one message on an attach socket. Unless it is an error, both segments come with it."""

    board: int = 0
    session: int = 0
    token: str = ""
    error: Failure | None = None
