"""Which channels exist, with what options and groups, and who has them open.

Receivers that name no group are the group `None`. It exists from the start, so that a sender may
come first. Once a channel has had a named group, it too lasts only while it has receivers.
"""

import itertools
import math
from collections.abc import Container
from dataclasses import astuple, dataclass, field

from bridge._native import ChannelAdmin, now_ns
from bridge.errors import BadRequest, CapacityExceeded, channel_closed
from bridge.ref import check_name
from bridge.wire.messages import ChannelEntry, GroupEntry, Open, Overflow, Port
from bridge.worker.recovery.checkpoint import Checkpoint
from bridge.worker.store.losses import Absence, Losses

DEFAULT_DEPTH = 8
MAX_OPEN = 4096  # for each client


@dataclass(slots=True)
class _Options:
    """None until somebody gives it, so that the order in which processes start does not matter."""

    depth: int | None = None
    overflow: Overflow | None = None

    def check(self, request: Open, whose: str) -> None:
        for option in ("depth", "overflow"):
            own, given = getattr(self, option), getattr(request, option)
            if own and given and own != given:
                raise BadRequest(f"{option}: {whose} has {own!r}, which conflicts with {given!r}")

    def adopt(self, request: Open) -> None:
        self.depth, self.overflow = self.depth or request.depth, self.overflow or request.overflow


@dataclass(slots=True)
class _Group:
    id: int
    options: _Options = field(default_factory=_Options)
    receivers: int = 0


@dataclass(slots=True)
class _Channel:
    name: str
    id: int
    options: _Options = field(default_factory=_Options)
    groups: dict[str | None, _Group] = field(default_factory=dict)
    fans_out: bool = False
    members: int = 0
    deleted: bool = False

    def limit(self, group: _Group | None) -> tuple[int, Overflow]:
        own = group.options if group else self.options
        depth = own.depth or self.options.depth or DEFAULT_DEPTH
        return depth, own.overflow or self.options.overflow or "block"


@dataclass(slots=True)
class Member:
    id: int
    session: int
    request: int  # the id of the one that opened it
    channel: _Channel
    group: str | None
    receives: bool = False


class Channels:
    def __init__(
        self, admin: ChannelAdmin, checkpoint: Checkpoint, orphan_ttl_s: float | None
    ) -> None:
        self._admin = admin
        self._ttl_s = math.inf if orphan_ttl_s is None else orphan_ttl_s
        self._checkpoint = checkpoint
        self._losses = Losses(checkpoint)
        self._ids = itertools.count(now_ns() >> 10)  # past those of the last worker
        self.version = 0
        self._by_name: dict[str, _Channel] = {}
        self._members: dict[int, dict[int, Member]] = {}  # by session, then by id
        self._unused: dict[str, float] = {}  # when each expires, the soonest first

    def __len__(self) -> int:
        return len(self._by_name)

    @property
    def next_due(self) -> float:
        return next(iter(self._unused.values()), math.inf)

    def restore(self, sessions: Container[int], now: float) -> None:
        """Take on the last worker's. A member is saved before its group, and forgotten before."""
        by_id = {}
        for channel_id, (name, options, fans_out, saved) in self._checkpoint.inherit(
            "channel"
        ).items():
            groups = {key: _Group(group_id, _Options(*own)) for key, group_id, own in saved}
            by_id[channel_id] = _Channel(name, channel_id, _Options(*options), groups, fans_out)
            self._by_name[name], self._unused[name] = by_id[channel_id], now + self._ttl_s
        self._admin.recover({t: [g.id for g in c.groups.values()] for t, c in by_id.items()})
        for member_id, saved in self._checkpoint.inherit("member").items():
            session, request, channel_id, name, group, receives = saved
            if session not in sessions:
                self._checkpoint.save("member", member_id, None)
                continue
            channel = by_id.get(channel_id) or _Channel(name, channel_id, deleted=True)
            self._admit(member := Member(member_id, session, request, channel, group))
            if receives and group in channel.groups:
                member.receives = True
                channel.groups[group].receivers += 1
        for channel in by_id.values():
            for key in [key for key, group in channel.groups.items() if not group.receivers]:
                if channel.fans_out:
                    self._remove_group(channel, key)
            self._apply_limits(channel)

    def open(self, session: int, request: Open, now: float) -> Member:
        name, group = check_name(request.name, "name"), request.group
        if len(self._members.get(session, ())) >= MAX_OPEN:
            raise CapacityExceeded(f"a client may have {MAX_OPEN} channels open")
        channel = self._by_name.get(name) or self._create(name, now)
        if group is None:
            channel.options.check(request, f"channel {name!r}")
        elif check_name(group, "group") in channel.groups:
            channel.groups[group].options.check(request, f"group {group!r} of channel {name!r}")
        own = self._members.get(session, {}).values() if request.retry else ()
        member = next((m for m in own if m.request == request.id and m.channel is channel), None)
        if member is None:
            self._admit(member := Member(next(self._ids), session, request.id, channel, group))
            self._save_member(member)
        try:
            if group is not None:
                self.join(member)
        except CapacityExceeded:
            self.leave(session, member.id, now)
            raise
        (channel.options if group is None else channel.groups[group].options).adopt(request)
        if request.depth or request.overflow:
            self._save(channel)
            self._apply_limits(channel)
        return member

    def member(self, session: int, member_id: int) -> Member:
        if (member := self._members.get(session, {}).get(member_id)) is None:
            self._losses.check(member_id)
            raise channel_closed(str(member_id), "left")
        if member.channel.deleted:
            raise channel_closed(member.channel.name, "deleted")
        return member

    def join(self, member: Member) -> None:
        """Make it one of its group's receivers."""
        channel, groups = member.channel, member.channel.groups
        if member.receives:
            return
        self._save_member(member, receives=True)
        if member.group not in groups:
            unclaimed = groups.get(None)
            if unclaimed and not unclaimed.receivers:  # the first group gets what was sent before
                self._losses.record_loss(
                    channel.id,
                    unclaimed.id,
                    lambda: f"Its items have gone to group {member.group!r} since",
                )
                groups[member.group] = groups.pop(None)
            else:
                self._add_group(channel, member.group)
            channel.fans_out = True
            self._save(channel)
        groups[member.group].receivers += 1
        member.receives = True
        self.version += 1

    def port(self, member: Member) -> Port:
        group = member.channel.groups.get(member.group)
        group_id = group.id if group and member.receives else 0
        return Port(member.id, *member.channel.limit(group), member.channel.id, group_id)

    def count_groups(self, member: Member) -> int:
        return sum(bool(group.receivers) for group in member.channel.groups.values())

    def leave(self, session: int, member_id: int, now: float) -> bool:
        """True if that may have left items that nobody will receive."""
        if (member := self._members.get(session, {}).pop(member_id, None)) is None:
            self._losses.forget(member_id)
            return False
        self._checkpoint.save("member", member_id, None)
        if (channel := member.channel).deleted:
            return False
        self._admin.wake_all(channel.id)  # another of its threads may be asleep there
        channel.members -= 1
        if not channel.members:
            self._unused[channel.name] = now + self._ttl_s
        if not member.receives:
            return False
        group = channel.groups[member.group]
        group.receivers -= 1
        if group.receivers or not channel.fans_out:
            return False
        self._remove_group(channel, member.group)
        return True

    def leave_all(self, session: int, may_be_alive: bool, now: float) -> None:
        for member in list(self._members.get(session, {}).values()):
            if may_be_alive and not (channel := member.channel).deleted:
                absence = Absence(channel.name, channel.id, self.port(member).group)
                self._losses.record(member.id, absence)
            self.leave(session, member.id, now)
        self._members.pop(session, None)

    def delete(self, name: str) -> None:
        channel = self._by_name.pop(name)

        def describe() -> str:
            count = sum(self._admin.count_queued(channel.id, g.id) for g in channel.groups.values())
            return f"It has expired or been deleted since, with {count} items" if count else ""

        self._losses.record_loss(channel.id, None, describe)
        channel.deleted = True
        self._unused.pop(name, None)
        self._checkpoint.save("channel", channel.id, None)
        self._admin.remove(channel.id)
        self.version += 1

    def expire(self, now: float) -> bool:
        """Delete those that nobody has had open for long enough. True if there were any."""
        any_due = self.next_due <= now
        while self.next_due <= now:
            self.delete(next(iter(self._unused)))
        return any_due

    def listing(self, now: float) -> list[ChannelEntry]:
        admin, entries = self._admin, []
        for name, channel in sorted(self._by_name.items()):
            groups = [
                GroupEntry(
                    key, *channel.limit(g), admin.count_queued(channel.id, g.id), g.receivers
                )
                for key, g in channel.groups.items()
            ]
            left_s = self._unused.get(name, math.inf) - now
            expires_in_s = None if math.isinf(left_s) else max(left_s, 0.0)
            finished = admin.is_finished(channel.id)
            entries.append(ChannelEntry(name, channel.members, finished, expires_in_s, groups))
        return entries

    def _create(self, name: str, now: float) -> _Channel:
        channel = self._by_name[name] = _Channel(name, self._admin.create())
        self._unused[name] = now + self._ttl_s
        self._add_group(channel, None)
        self._save(channel)
        return channel

    def _admit(self, member: Member) -> None:
        self._members.setdefault(member.session, {})[member.id] = member
        member.channel.members += 1
        if not member.channel.deleted:
            self._unused.pop(member.channel.name, None)

    def _save(self, channel: _Channel) -> None:
        groups = [(key, group.id, astuple(group.options)) for key, group in channel.groups.items()]
        saved = channel.name, astuple(channel.options), channel.fans_out, groups
        self._checkpoint.save("channel", channel.id, saved)

    def _save_member(self, member: Member, receives: bool = False) -> None:
        channel = member.channel
        saved = member.session, member.request, channel.id, channel.name, member.group, receives
        self._checkpoint.save("member", member.id, saved)

    def _remove_group(self, channel: _Channel, name: str | None) -> None:
        group = channel.groups.pop(name)

        def describe() -> str:
            whose = "The receivers with no group" if name is None else f"Group {name!r}"
            count = self._admin.count_queued(channel.id, group.id)
            return f"{whose} lost the {count} items that were queued, and any that were sent since"

        self._losses.record_loss(channel.id, group.id, describe)
        self._save(channel)
        self._admin.remove_group(channel.id, group.id)

    def _add_group(self, channel: _Channel, name: str | None) -> None:
        depth, overflow = channel.limit(None)
        group_id = self._admin.add_group(channel.id, depth, overflow == "drop_oldest")
        channel.groups[name] = _Group(group_id)

    def _apply_limits(self, channel: _Channel) -> None:
        for group in channel.groups.values():
            depth, overflow = channel.limit(group)
            self._admin.set_limit(channel.id, group.id, depth, overflow == "drop_oldest")
