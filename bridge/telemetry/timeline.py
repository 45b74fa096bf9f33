"""Events as a timeline in the Trace Event Format, which Perfetto opens.

The file is a JSON array with an entry a line. It opens without its last bracket too.
"""

import itertools
import time
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import psutil

from bridge.telemetry import events
from bridge.telemetry.events import Event
from bridge.telemetry.file_writer import File, Lines

_MOST_EXPORTS = 1 << 20  # that are open, and can get arrows
_MOST_CLOSED = 4096  # since an import may be reported after the close
_MOST_TRACKS = 1 << 16
_LEAD_S = 86_400  # Perfetto drops negative times, and a call may have begun before the trace
_JITTER_US = 2.0  # events' times are converted from another clock

_encode = msgspec.json.Encoder().encode
_Place = tuple[int, int, float]  # pid, tid and time


class Timeline:
    def __init__(self, path: Path, is_local: bool) -> None:
        """Replaces the file. `is_local` says that the worker's pids are this host's."""
        self._origin_s = time.time() - _LEAD_S
        self._is_local = is_local
        first = {"ph": "M", "name": "bridge_origin", "pid": 0, "args": {"time": self._origin_s}}
        self._file = File(path, f"[{_encode(first).decode()}\n")
        path.write_text(self._file.header)
        self._lines: list[str] = []
        self._pids: set[int] = set()
        self._lanes: dict[tuple[Any, ...], list[list[Any]]] = {}  # each a tid, and its last end
        self._spare_tids = itertools.count(1 << 30)
        self._arrows = itertools.count(1)
        self._exports: OrderedDict[str, _Place] = OrderedDict()
        self._closed: OrderedDict[str, _Place] = OrderedDict()

    def lines(self, batch: list[Event], is_last: bool = False) -> Lines:
        for event in batch:
            self._add(event)
        lines, self._lines = self._lines + ["]\n"] * is_last, []
        return {self._file: lines} if lines else {}

    def _add(self, event: Event) -> None:
        about, operation = event.metadata, events.operation_of(event)
        start = round(max(event.time - self._origin_s, 0) * 1e6, 3)
        length = round(max(event.measurements["duration_ms"] * 1e3, 0.002), 3)
        pid = about["pid"] or 0
        is_mark = event.name.startswith(events.MARK_PREFIX)
        if not is_mark:
            track: tuple[Any, ...] = (pid, about.get("thread", 0))
        else:
            track = (
                pid,
                about["thread"] * (about["stream"] is None),
                about["device"],
                about["stream"],
            )
        tid, start = self._lane(track, about, start, length)
        self._write(
            {
                "ph": "X",
                "name": operation if "name" not in about else f"{operation} {about['name']}",
                "cat": "stream" if is_mark else "call",
                "pid": pid,
                "tid": tid,
                "ts": start,
                "dur": length,
                "args": about | {"bytes": event.measurements["bytes"]},
            }
        )
        place = pid, tid, round(start + length / 2, 3)
        if event.name == events.BUILD:  # readers import the handle that this names
            self._follow("export", about["ref"], place, length)
        elif not is_mark and event.name not in events.NO_CALLS:
            self._follow(operation, about["ref"], place, length)

    def _follow(self, operation: str, ref_id: str, place: _Place, length: float) -> None:
        if operation == "export":
            _keep(self._exports, ref_id, place, _MOST_EXPORTS)
        elif operation == "close":
            if export := self._exports.pop(ref_id, None):
                _keep(self._closed, ref_id, export, _MOST_CLOSED)
        elif export := self._exports.get(ref_id) or self._closed.get(ref_id):
            arrow = {"name": "hand-off", "cat": "call", "id": next(self._arrows)}
            # An arrow cannot point back in time, so an import that waited is hit later.
            hit = min(max(place[2], export[2]), place[2] + length / 2)
            self._write(arrow | {"ph": "s", "pid": export[0], "tid": export[1], "ts": export[2]})
            self._write(arrow | {"ph": "f", "bp": "e", "pid": place[0], "tid": place[1], "ts": hit})

    def _lane(
        self, track: tuple[Any, ...], about: dict[str, Any], start: float, length: float
    ) -> tuple[int, float]:
        """Slices of one track must not overlap, so those that do get a further one."""
        if (lanes := self._lanes.get(track)) is None:
            if len(self._lanes) >= _MOST_TRACKS:
                self._lanes, self._pids = {}, set()
            lanes = self._lanes[track] = []
        for lane in lanes:
            if lane[1] <= start + _JITTER_US:
                start = max(start, lane[1])
                lane[1] = round(start + length + 0.002, 3)
                return lane[0], start
        pid, thread, *stream = track
        tid = thread if thread and not (lanes or stream) else next(self._spare_tids)
        lanes.append([tid, round(start + length + 0.002, 3)])
        name = f"thread {thread}" if thread else "calls"
        if stream:
            name = f"{name}, marks" if stream[1] is None else f"{stream[0]} stream {stream[1]:#x}"
        self._label("thread_name", pid, tid, name)
        if pid not in self._pids:
            self._pids.add(pid)
            self._label("process_name", pid, 0, self._process_name(pid, about.get("rank", -1)))
        return tid, start

    def _process_name(self, pid: int, rank: int) -> str:
        name = "client" if pid else "worker and unnamed clients"
        with suppress(psutil.Error, OverflowError):
            name = psutil.Process(pid).name() if pid and self._is_local else name
        name = name.encode(errors="backslashreplace").decode()
        return name if rank < 0 else f"{name}, rank {rank}"

    def _label(self, kind: str, pid: int, tid: int, name: str) -> None:
        self._write({"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": name}})

    def _write(self, entry: dict[str, Any]) -> None:
        self._lines.append(f",{_encode(entry).decode()}\n")


def _keep(places: OrderedDict[str, _Place], ref_id: str, place: _Place, most: int) -> None:
    places[ref_id] = place
    if len(places) > most:
        places.popitem(last=False)
