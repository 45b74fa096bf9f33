"""Events as the rows of sysTrace's MSPTI activity files. The numbers are from MSPTI's header."""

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
_FLAGS, _STREAM_FLAGS = (2, 4), (16, 32)  # start and end

_MAY_USE_A_STREAM = {
    "to_device",
    "requested",
    "via_host",
    "tree",
}  # though the handle is the host's
_JOIN_S = 30.0  # how long a call and the marks on its streams wait for each other
_MOST_JOINING = 1 << 16
_NEXT_PAIR = 1 << 53  # past any correlation id of our clients'


@dataclass(slots=True)
class _Transfer:
    """One that may have marks on a GPU's stream. They can come before or after its call."""

    due: float
    call: Event | None = None
    marks: list[Event] = field(default_factory=list)
    pairs: int = 0  # written so far


class Activities:
    def __init__(self, directory: Path) -> None:
        self._directory, self._address = directory, _host_address()
        self._rows: dict[tuple[str, int], list[str]] = defaultdict(list)
        self._joining: OrderedDict[int, _Transfer] = OrderedDict()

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
            if (call := transfer.call) and not transfer.pairs:
                self._copy(call, _name(call), call)
        rows, self._rows = self._rows, defaultdict(list)
        return {
            File(self._directory / f"mspti-{kind}-{self._address}-{rank}.csv", HEADERS[kind]): own
            for (kind, rank), own in rows.items()
        }

    def _add_call(self, call: Event, now: float) -> None:
        about, (start, end), name = call.metadata, _times(call), _name(call)
        self._rows["api", about.get("rank", -1)].append(
            f"{_API},{start},{end},{about['pid'] or 0},{about.get('thread', 0)},"
            f"{about.get('correlation_id', 0)},{name}\n"
        )
        if call.name == events.CLOSE:
            return
        if about["device"] == "cpu" and about.get("reason") not in _MAY_USE_A_STREAM:
            self._copy(call, name, call)
        else:
            transfer = self._joining.setdefault(about["correlation_id"], _Transfer(now + _JOIN_S))
            if transfer.call and not transfer.pairs:  # a peer has used the id twice
                self._copy(transfer.call, _name(transfer.call), transfer.call)
            transfer.call = call
            self._join(transfer)

    def _add_mark(self, mark: Event, now: float) -> None:
        about = mark.metadata
        if about["stream"] is None:
            self._pair(mark, about["correlation_id"], _FLAGS, _HOST, mark)
        else:
            transfer = self._joining.setdefault(about["correlation_id"], _Transfer(now + _JOIN_S))
            transfer.marks.append(mark)
            if transfer.call:
                self._join(transfer)

    def _join(self, transfer: _Transfer) -> None:
        """The analyser wants four times for each id: the call's two, and the stream's."""
        for mark in transfer.marks:
            marker_id = mark.metadata["correlation_id"] + transfer.pairs * _NEXT_PAIR
            self._pair(mark, marker_id, _STREAM_FLAGS, _HOST, transfer.call or mark)
            self._pair(mark, marker_id, _STREAM_FLAGS, _DEVICE, mark)
            if transfer.call:
                self._copy(transfer.call, _name(transfer.call), mark)
            transfer.pairs += 1
        transfer.marks.clear()

    def _pair(
        self, mark: Event, marker_id: int, flags: tuple[int, int], source: int, timed: Event
    ) -> None:
        about, (start, end) = mark.metadata, _times(timed)
        if source == _HOST:
            ids = f"{about['pid'] or 0},{about['thread']}"
        else:
            ids = f"{_ordinal(about['device'])},{about['stream']}"
        name = _marker_name(mark.name, about["device"], mark.measurements["bytes"])
        middle = f"{marker_id},{_MARKER},{name},{source}"
        self._rows["marker", about.get("rank", -1)] += (
            f"{flags[0]},{middle},{start},{ids},{ids}\n",
            f"{flags[1]},{middle},{end},{ids},{ids}\n",
        )

    def _copy(self, call: Event, name: str, timed: Event) -> None:
        if not events.is_copy(call):
            return
        about, (start, end) = call.metadata, _times(timed)
        where = f"{_ordinal(timed.metadata['device'])},{timed.metadata.get('stream', -1)}"
        kind = known_reason(about["reason"]) if "reason" in about else about["route"]
        self._rows["kernel", about.get("rank", -1)].append(
            f"{_KERNEL},{start},{end},{where},{about['correlation_id']},{kind},{name}\n"
        )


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
