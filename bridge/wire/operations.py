"""The table of operations. Dispatch, the schema and the C++ message types all come from it."""

import functools
import operator
from enum import Flag, auto
from typing import Any, NamedTuple

import msgspec

from bridge.wire import messages as m


class Rule(Flag):
    NONE = 0
    SESSION = auto()  # an unattached caller that has no session is given one
    LOCAL = auto()  # it is refused over TCP
    ATTACHED = auto()  # it is refused unless the caller has a client area
    JOURNALLED = auto()  # a retry takes effect only once, even across a restart of the worker
    WAITS_FOR_ROOM = auto()  # its whole `wait_s` is one wait; clients make other waits in slices
    USES_DISK = auto()  # with a `data_dir`, its reply may take longer than its `wait_s`


class Operation(NamedTuple):
    request: type[m.Request]
    result: type[msgspec.Struct]
    handler: str  # a method, in a module of `bridge.worker.handlers`
    rules: Rule = Rule.NONE

    @property
    def name(self) -> str:
        return str(self.request.__struct_config__.tag)


_SESSION, _ATTACHED = Rule.SESSION, Rule.SESSION | Rule.ATTACHED
_ONCE, _DISK = Rule.JOURNALLED, Rule.USES_DISK
_WAITS = Rule.WAITS_FOR_ROOM | _DISK

OPERATIONS = (
    Operation(m.Hello, m.Welcome, "admin.hello"),
    Operation(m.Ping, m.Pong, "admin.ping"),
    Operation(m.Bye, m.Done, "admin.bye"),
    Operation(m.Stop, m.Done, "stopping.stop", Rule.LOCAL),
    Operation(m.Retire, m.Retired, "stopping.retire", Rule.LOCAL),
    Operation(m.GetStats, m.Stats, "admin.stats"),
    Operation(m.GetActivity, m.Activity, "admin.activity"),
    Operation(m.List, m.Listing, "objects.list"),
    Operation(m.ListPinned, m.PinnedListing, "admin.pinned"),
    Operation(m.Loan, m.Lent, "loans.lend", _ATTACHED | _WAITS),
    Operation(m.Reserve, m.Lent, "loans.reserve", _ATTACHED),
    Operation(m.GetSegment, m.Segment, "loans.segment", _ATTACHED),
    Operation(m.Download, m.Lent, "loans.download", _ATTACHED | _WAITS),
    Operation(m.Marks, m.Done, "admin.marks"),
    Operation(m.Rebuilt, m.Done, "objects.rebuilt", _ATTACHED),
    Operation(m.Export, m.Written, "uploads.export", _SESSION | _ONCE | _WAITS),
    Operation(m.Write, m.Written, "uploads.write", _SESSION | _DISK),
    Operation(m.Import, m.Opened, "downloads.open", _SESSION | _WAITS),
    Operation(m.Read, m.Done, "downloads.read", _SESSION),
    Operation(m.Close, m.Closed, "objects.close", _ONCE | _DISK),
    Operation(m.Cancel, m.Done, "admin.cancel"),
    Operation(m.Lookup, m.Found, "names.lookup"),
    Operation(m.Publish, m.Done, "names.publish", _SESSION | _DISK),
    Operation(m.ListNames, m.NameListing, "names.list"),
    Operation(m.Restore, m.Done, "loans.restore", _ATTACHED | _WAITS),
    Operation(m.Lock, m.Done, "locks.lock", _SESSION),
    Operation(m.Unlock, m.Unlocked, "locks.unlock", _SESSION | _DISK),
    Operation(m.OpenCache, m.CacheStats, "caches.open"),
    Operation(m.ListCaches, m.CacheListing, "caches.list"),
    Operation(m.FindKey, m.FoundKey, "caches.find"),
    Operation(m.EraseKey, m.Erased, "caches.erase"),
    Operation(m.ListKeys, m.KeyListing, "caches.keys"),
    Operation(m.SetDefault, m.Defaulted, "builds.set_default", _SESSION),
    Operation(m.Build, m.Turn, "builds.build", _SESSION),
    Operation(m.Keep, m.Kept, "builds.keep", _SESSION | _DISK),
    Operation(m.Use, m.FoundKey, "builds.use", _SESSION | _DISK),
    Operation(m.ListVersions, m.VersionListing, "builds.versions"),
    Operation(m.ListBuilt, m.BuiltListing, "builds.built"),
    Operation(m.Open, m.Port, "channels.open", _SESSION),
    Operation(m.Join, m.Port, "channels.join", _SESSION),
    Operation(m.Leave, m.Done, "channels.leave", _SESSION),
    Operation(m.Finish, m.Done, "channels.finish", _SESSION),
    Operation(m.Reopen, m.Reopened, "channels.reopen", _SESSION),
    Operation(m.Delete, m.Done, "channels.delete", _SESSION),
    Operation(m.DeleteGroup, m.Done, "channels.delete_group", _SESSION),
    Operation(m.GetChannel, m.ChannelReport, "channels.report", _SESSION),
    Operation(m.Acknowledge, m.Acknowledged, "claims.acknowledge", _SESSION),
    Operation(m.Requeue, m.Done, "claims.requeue", _SESSION),
    Operation(m.GiveBack, m.Done, "claims.give_back", _SESSION),
    Operation(m.AwaitGroups, m.Done, "channels.await_groups", _SESSION),
    Operation(m.Send, m.Sent, "channel_proxy.send", _SESSION | _ONCE),
    Operation(m.Receive, m.Opened, "channel_proxy.receive", _SESSION | _ONCE | _DISK),
    Operation(m.Release, m.Done, "channel_proxy.release", _SESSION | _ONCE),
    Operation(m.Answer, m.Done, "channel_proxy.answer", _SESSION),
    Operation(m.ListChannels, m.ChannelListing, "channels.list"),
)

BY_NAME = {operation.name: operation for operation in OPERATIONS}
BY_REQUEST = {operation.request: operation for operation in OPERATIONS}
AnyRequest: Any = functools.reduce(operator.or_, BY_REQUEST)


def has_rule(request: m.Request, rule: Rule) -> bool:
    """Of several, any one is enough."""
    return bool(rule & BY_REQUEST[type(request)].rules)
