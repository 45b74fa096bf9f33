"""Events as the rows of sysTrace's MSPTI activity files. The numbers are from MSPTI's header."""

import random
import socket
import time
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import psutil

from bridge.common.policy import known_reason
from bridge.telemetry import events
from bridge.telemetry.events import Event
from bridge.telemetry.file_writer import File, Lines

HEADERS = {
    "marker": "Flag,Id,Kind,Name,SourceKind,Timestamp,msptiObjectId_Ds_DeviceId,"
    "msptiObjectId_Ds_StreamId,msptiObjectId_Pt_ProcessId,msptiObjectId_Pt_ThreadId\n",
    "kernel": "Kind,Start,End,DevId,StrmId,CorrId,Type,Name\n",
    "api": "Kind,Start,End,Pid,Tid,CorrId,Name\n",
}
_MARKER, _KERNEL, _API = 1, 2, 3
_HOST, _DEVICE = 0, 1
_START, _END = 16, 32  # the only flags that the analyser reads
_NO_RANK = (1 << 31) - 1  # it reads the digits after the last hyphen, and so -1 as 1

# Fallbacks that do, though their handle is the host's
_MAY_USE_A_STREAM = {
    "to_device",
    "requested",
    "via_host",
    "tree",
    "device_full",
    "ipc",
    "worker_no_device",
}
_JOIN_S = 30.0  # how long a call and the marks on its streams wait for each other
_MOST_JOINING = 1 << 16
_NEXT_PAIR = 1 << 53  # past any correlation id of our clients'
_NUMBERED_PAIRS = 512  # later ones of a transfer get random ids above theirs, which fit 63 bits


@dataclass(slots=True)
class _Transfer:
    """One that may have marks on a GPU's stream. They can come before or after its call."""

    due: float
    call: Event | None = None
    marks: list[Event] = field(default_factory=list)
    has_marks: bool = False  # that have been written


class Activities:
    def __init__(self, directory: Path) -> None:
        self._directory, self._address = directory, _host_address()
        self._rows: dict[tuple[str, int], list[str]] = defaultdict(list)
        self._joining: OrderedDict[int, _Transfer] = OrderedDict()
        self._pairs: OrderedDict[int, int] = OrderedDict()  # written so far, by correlation id

    def lines(self, batch: list[Event], is_last: bool = False) -> Lines:
        now = time.monotonic()
        for event in batch:
            if event.name.startswith(events.MARK_PREFIX):
                self._add_mark(event, now)
            elif event.name in events.NO_CALLS:
                continue  # the format has rows only for a client's calls
            elif event.name != events.CLOSE or event.metadata.get("reason") == "closed":
                self._add_call(event, now)
        joining = self._joining
        while joining and (
            is_last or len(joining) > _MOST_JOINING or next(iter(joining.values())).due < now
        ):
            transfer = joining.popitem(last=False)[1]
            self._join(transfer)
            if (call := transfer.call) and not transfer.has_marks:
                self._copy(call, _name(call), call)
        rows, self._rows = self._rows, defaultdict(list)
        return {
            File(self._directory / f"mspti-{kind}-{self._address}-{rank}.csv", HEADERS[kind]): own
            for (kind, rank), own in rows.items()
        }

    def _add_call(self, call: Event, now: float) -> None:
        about, (start, end), name = call.metadata, _times(call), _name(call)
        self._rows["api", _rank(call)].append(
            f"{_API},{start},{end},{about['pid'] or 0},{about.get('thread', 0)},"
            f"{about.get('correlation_id', 0)},{name}\n"
        )
        if call.name == events.CLOSE:
            return
        if about["device"] == "cpu" and about.get("reason") not in _MAY_USE_A_STREAM:
            self._copy(call, name, call)
        else:
            transfer = self._joining.setdefault(about["correlation_id"], _Transfer(now + _JOIN_S))
            if transfer.call and not transfer.has_marks:  # a peer has used the id twice
                self._copy(transfer.call, _name(transfer.call), transfer.call)
            transfer.call = call
            self._join(transfer)

    def _add_mark(self, mark: Event, now: float) -> None:
        about = mark.metadata
        if about["stream"] is None:
            self._write_marks(mark, mark)
        else:
            transfer = self._joining.setdefault(about["correlation_id"], _Transfer(now + _JOIN_S))
            transfer.marks.append(mark)
            if transfer.call:
                self._join(transfer)

    def _join(self, transfer: _Transfer) -> None:
        for mark in transfer.marks:
            self._write_marks(mark, transfer.call or mark)
            if transfer.call:
                self._copy(transfer.call, _name(transfer.call), mark)
            transfer.has_marks = True
        transfer.marks.clear()

    def _write_marks(self, mark: Event, call: Event) -> None:
        """The analyser wants four times for each id: those of the launch, and those of the work.

        It takes the time between the two for the launch's delay. A call often lasts until its work
        is done, so the launch ends where the work starts, if not before.
        """
        about, work = mark.metadata, _times(mark)
        launch = [min(time_ns, work[0]) for time_ns in _times(call)]
        stream = -1 if about["stream"] is None else about["stream"]
        name = _marker_name(mark.name, about["device"], mark.measurements["bytes"])
        middle = f"{self._marker_id(about['correlation_id'])},{_MARKER},{name}"
        for source, (start, end), ids in (
            (_HOST, launch, f"{about['pid'] or 0},{about['thread']}"),
            (_DEVICE, work, f"{_ordinal(about['device'])},{stream}"),
        ):
            self._rows["marker", _rank(mark)] += (
                f"{_START},{middle},{source},{start},{ids},{ids}\n",
                f"{_END},{middle},{source},{end},{ids},{ids}\n",
            )

    def _marker_id(self, correlation_id: int) -> int:
        """The analyser would mix up the times of pairs that had the same one."""
        self._pairs[correlation_id] = (earlier := self._pairs.pop(correlation_id, 0)) + 1
        if len(self._pairs) > _MOST_JOINING:
            self._pairs.popitem(last=False)
        if earlier < _NUMBERED_PAIRS:
            return correlation_id + earlier * _NEXT_PAIR
        return random.randrange(_NUMBERED_PAIRS * _NEXT_PAIR, 1 << 63)

    def _copy(self, call: Event, name: str, timed: Event) -> None:
        if not events.is_copy(call):
            return
        about, (start, end) = call.metadata, _times(timed)
        where = f"{_ordinal(timed.metadata['device'])},{timed.metadata.get('stream', -1)}"
        kind = known_reason(about["reason"]) if "reason" in about else about["route"]
        self._rows["kernel", _rank(call)].append(
            f"{_KERNEL},{start},{end},{where},{about['correlation_id']},{kind},{name}\n"
        )


def _rank(event: Event) -> int:
    rank: int = event.metadata.get("rank", -1)
    return _NO_RANK if rank < 0 else rank


def _times(event: Event) -> tuple[int, int]:
    start = int(event.time * 1e9)
    return start, start + max(round(event.measurements["duration_ms"] * 1e6), 0)


def _name(call: Event) -> str:
    """It starts with a word of ours, so no spreadsheet takes it for a formula."""
    operation, name = events.operation_of(call), call.metadata.get("name")
    return operation if name is None else _quoted(f"{operation} {name}")


@lru_cache(maxsize=1024)
def _marker_name(event_name: str, device: str, size_bytes: int) -> str:
    """The analyser splits it into an operation, a group, a type and a count."""
    name = f"{event_name.removeprefix(events.MARK_PREFIX)}!{device.replace('!', '?')}"
    name += f"!uint8!{size_bytes}"
    return name if device.replace(":", "").isalnum() else _quoted(name)


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def _ordinal(device: str) -> int:
    number = device.rpartition(":")[2]
    return int(number) if number.isdecimal() else -1


def _host_address() -> str:
    """The first IPv4 address that is not loopback's."""
    for addresses in psutil.net_if_addrs().values():
        for address in addresses:
            if address.family == socket.AF_INET and not address.address.startswith("127."):
                return str(address.address)
    return "127.0.0.1"
