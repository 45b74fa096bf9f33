import csv
import itertools
import json
import os
import re
import signal
import threading
import time
from collections import defaultdict

import numpy as np
import pytest

import bridge
from bridge.telemetry import file_writer
from bridge.telemetry.events import Event
from bridge.telemetry.mspti import Activities
from bridge.telemetry.timeline import Timeline
from tests.support.analyser import NO_RANK, operations
from tests.support.common import eventually
from tests.support.processes import Peer, cli, kill_service, small_files, suspend

HEADERS = {
    "marker": "Flag,Id,Kind,Name,SourceKind,Timestamp,msptiObjectId_Ds_DeviceId,"
    "msptiObjectId_Ds_StreamId,msptiObjectId_Pt_ProcessId,msptiObjectId_Pt_ThreadId",
    "kernel": "Kind,Start,End,DevId,StrmId,CorrId,Type,Name",
    "api": "Kind,Start,End,Pid,Tid,CorrId,Name",
}


def rows(directory, kind, rank=NO_RANK):
    (path,) = (
        p for p in directory.iterdir() if re.fullmatch(rf"mspti-{kind}-[\d.]+-{rank}.csv", p.name)
    )
    with path.open(newline="") as file:
        reader = csv.DictReader(file, strict=True)
        assert ",".join(reader.fieldnames) == HEADERS[kind]
        found = list(reader)
    assert all(None not in (*row, *row.values()) and row["Kind"].isdigit() for row in found)
    return found


def finish(process, number=signal.SIGINT, status=0):
    process.send_signal(number)
    errors = process.stderr.read()
    assert process.wait(30) == status, errors
    return errors


@pytest.fixture
def trace(command, worker, tmp_path):
    return lambda **options: command(
        "trace", "--endpoint", worker.endpoint, "--dir", tmp_path, **options
    )


def test_calls_copies_and_marks_are_joined(trace, client, mode, tmp_path):
    tracer, before = trace(), time.time_ns()
    name = '=cmd|"a",b\r\nc'
    ref = client.to_dlpack(np.ones(100), name=name)
    client.from_dlpack(ref)
    client.close(ref)
    assert "lost 0 events and 0 rows" in finish(tracer)
    export, imported, close = api = rows(tmp_path, "api")
    assert [row["Name"] for row in api] == [f"{op} {name}" for op in ("export", "import", "close")]
    thread = threading.get_native_id() if mode == "attached" else 0
    assert {(r["Kind"], r["Pid"], r["Tid"]) for r in api} == {("3", f"{os.getpid()}", f"{thread}")}
    assert before < int(export["Start"]) < int(export["End"]) < int(close["End"]) < time.time_ns()
    copies = [(r["Kind"], r["CorrId"], r["Type"]) for r in rows(tmp_path, "kernel")]
    assert copies == (
        [("2", export["CorrId"], "staged")]
        if mode == "attached"
        else [("2", call["CorrId"], "disabled") for call in (export, imported)]
    )
    marks = [(r["Flag"], r["Id"], r["Kind"], r["SourceKind"]) for r in rows(tmp_path, "marker")]
    ids = [call["CorrId"] for call in (export, imported)]
    assert marks == [(f, own, "1", source) for own in ids for source in "01" for f in ("16", "32")]
    assert [own.name for own in operations(tmp_path)[NO_RANK]] == ["export", "import"]


@pytest.mark.parametrize(
    ("variables", "rank"),
    [({"RANK": "3", "RANK_ID": "5"}, 3), ({"RANK_ID": "0"}, 0), ({"RANK": "../x"}, NO_RANK)],
)
@pytest.mark.slow
def test_the_rank_is_the_clients(command, worker, mode, tmp_path, variables, rank):
    environment = os.environ | {"METRIC_PATH": str(tmp_path), "RANK": "9"}
    tracer = command("trace", "--endpoint", worker.endpoint, env=environment)
    with Peer(env=os.environ | variables) as peer:
        peer(f"client = bridge.connect({worker.endpoint!r}, enabled={mode == 'attached'})")
        peer("client.close(client.put(np.ones(3)))")
        peer.exit()
    finish(tracer, signal.SIGTERM)
    assert [len(rows(tmp_path, kind, rank)) for kind in HEADERS] == [4, 1, 2]
    assert list(operations(tmp_path)) == [rank]
    assert len(os.listdir(tmp_path)) == 3


@pytest.mark.slow
def test_it_flushes_as_it_goes_appends_and_ends_with_the_worker(trace, worker, attached, tmp_path):
    first = trace()
    attached.put(np.ones(3))
    eventually(lambda: len([path for path in tmp_path.iterdir() if path.stat().st_size]) == 3)
    finish(first, signal.SIGKILL, -signal.SIGKILL)
    second = trace()
    attached.put(np.ones(3))
    worker.stop()
    assert second.wait(30) == 0 and len(rows(tmp_path, "api")) == 2


@pytest.mark.slow
def test_a_dead_worker_loses_no_row(trace, worker, attached, tmp_path):
    tracer = trace()
    attached.put(np.ones(3))
    eventually(lambda: any(path.stat().st_size for path in tmp_path.iterdir()))
    kill_service(worker)
    assert tracer.wait(30) == 1 and len(rows(tmp_path, "api")) == 1


def test_a_full_disk_is_reported_and_tears_no_row(trace, attached, tmp_path):
    for count, status in ((2, 0), (100, 1)):
        tracer = trace(**small_files(2000))
        for _ in range(count):
            attached.put(np.ones(3))
        errors = finish(tracer, status=status)
    assert "Lost 100 rows" in errors and "File too large" in errors
    assert len(rows(tmp_path, "api")) == 2


def test_lost_events_are_counted(command, serve, stack, tmp_path):
    worker = serve(marks=False)
    tracer = command("trace", "--endpoint", worker.endpoint, "--dir", tmp_path)
    client, stopped = stack.enter_context(bridge.connect(worker.endpoint)), suspend(tracer.pid)
    ref = client.put(np.ones(1))
    for _ in range(100_000):
        client.get(ref)
    client.stats()
    stopped.resume()
    assert "Fell behind" in tracer.stderr.readline()
    lost = int(re.search(r"lost (\d+) events and 0 rows", finish(tracer))[1])
    assert lost + len(rows(tmp_path, "api")) == 100_001


def test_a_stop_waits_for_the_events_that_a_slow_worker_still_has(
    trace, worker, attached, tmp_path
):
    tracer = trace()
    ref = attached.put(np.ones(1))
    attached.get(ref)
    stopped = suspend(worker.pid)
    for _ in range(100):
        attached.get(ref)
    threading.Timer(0.5, stopped.resume).start()
    assert "lost 0 events" in finish(tracer)
    assert len(rows(tmp_path, "api")) == 102


def test_a_stuck_disk_holds_nobody_up_and_the_buffer_is_bounded(tmp_path, monkeypatch):
    entered, release, reports = threading.Event(), threading.Event(), []
    append = file_writer._append
    monkeypatch.setattr(file_writer, "MOST_CHARACTERS", 10)
    monkeypatch.setattr(
        file_writer, "_append", lambda *a: (entered.set(), release.wait(), append(*a))
    )
    file, sink = file_writer.File(tmp_path / "f", "head\n"), file_writer.FileWriter(reports.append)
    sink.add({file: ["first\n"]})
    entered.wait()
    for line in ("second\n", "third\n"):
        sink.add({file: [line]})
    release.set()
    sink.close()
    assert file.path.read_text() == "head\nfirst\nsecond\n"
    assert (sink.written, sink.lost, len(reports)) == (2, 1, 1)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_stream_has_host_and_device_rows_in_any_order_of_arrival(tmp_path, order):
    about = {"device": "cuda:1", "pid": 7, "rank": 2, "thread": 8, "correlation_id": 5}
    measured = {"duration_ms": 1000, "bytes": 64}
    events = [
        Event("bridge.zero_copy.export", 1, 1.0, measured, about | {"route": "staged"}),
        Event("mark.export", 1, 3.0, measured, about | {"stream": 9}),
        Event("mark.export", 2, 3.0, measured, about | {"stream": 9}),
    ]
    lines = Activities(tmp_path).lines([events[i] for i in order], True)
    by_kind = {file.path.name.split("-")[1]: own for file, own in lines.items()}
    assert by_kind["kernel"] == ["2,3000000000,4000000000,1,9,5,staged,export\n"] * 2
    assert by_kind["marker"] == [
        f"{flag},{marker_id},1,export!cuda:1!uint8!64,{source},{second}000000000,{ids},{ids}\n"
        for marker_id in (5, 5 + (1 << 53))
        for flag, source, second, ids in (
            (16, 0, 1, "7,8"),
            (32, 0, 2, "7,8"),
            (16, 1, 3, "1,9"),
            (32, 1, 4, "1,9"),
        )
    ]


def test_a_transfer_with_many_marks_has_an_id_for_each_and_no_negative_delay(tmp_path):
    about = {"device": "cuda:0", "pid": 7, "thread": 8, "correlation_id": (1 << 53) - 1}
    measured = {"duration_ms": 5000, "bytes": 64}
    events = [Event("bridge.zero_copy.import", 1, 1.0, measured, about | {"route": "shared"})]
    events += [
        Event("mark.import", 1, 2.0, measured, about | {"stream": s}) for s in [None, *[9] * 1100]
    ]
    for file, lines in Activities(tmp_path).lines(events, True).items():
        file.path.write_text(file.header + "".join(lines))
    assert operations(tmp_path)[NO_RANK] == [("import", 0, 5 * 10**9)] * 1101


def test_the_timeline_follows_the_trace_event_format(command, worker, attached, peer, tmp_path):
    readers = [peer(worker), peer(worker, "plain")]
    tracer = command("trace", "--endpoint", worker.endpoint, "--perfetto", tmp_path / "t.json")
    attached.put(np.ones(3), name='a"\n')
    for reader in readers:
        reader("""client.get('a"\\n').size""")
    channel = attached.channel("c")
    for _ in range(200):
        channel.send(np.ones(3))
        channel.receive()
    finish(tracer)
    entries = json.loads((tmp_path / "t.json").read_text())
    tracks, arrows = defaultdict(list), defaultdict(dict)
    for entry in entries:
        if entry["ph"] == "X":
            tracks[entry["pid"], entry["tid"]].append(entry)
    for slices in tracks.values():  # the format lets a thread's slices nest, but not overlap
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(slices))
    assert tracks.keys() == {(e["pid"], e["tid"]) for e in entries if e["name"] == "thread_name"}
    for end in (entry for entry in entries if entry["ph"] in "sf"):  # each binds to its slice
        (around,) = (
            s for s in tracks[end["pid"], end["tid"]] if 0 <= end["ts"] - s["ts"] <= s["dur"]
        )
        arrows[end["id"]][end["ph"]] = around, end["ts"]
    ends = [(arrow["s"][0], arrow["f"][0]) for arrow in arrows.values()]
    assert all(arrow["s"][1] <= arrow["f"][1] for arrow in arrows.values()) and len(ends) == 202
    assert all(a["args"]["ref"] == b["args"]["ref"] for a, b in ends)
    assert [(a["name"], a["pid"], b["name"], b["pid"]) for a, b in ends[:2]] == [
        ('export a"\n', os.getpid(), 'import a"\n', reader.pid) for reader in readers
    ]


def test_bad_places(worker, tmp_path):
    (tmp_path / "file").touch()
    assert "METRIC_PATH" in cli("trace", "--endpoint", worker.endpoint).stderr
    for flag in ("--dir", "--perfetto"):
        result = cli("trace", "--endpoint", worker.endpoint, flag, tmp_path / "file/x")
        assert result.returncode == 1 and "Not a directory" in result.stderr


def test_a_call_that_began_before_the_timeline_has_no_negative_time(tmp_path):
    about = {"pid": None, "ref": "r"}
    event = Event(
        "bridge.zero_copy.export", 1, time.time() - 60, {"duration_ms": 1, "bytes": 1}, about
    )
    (lines,) = Timeline(tmp_path / "t", True).lines([event]).values()
    assert json.loads(lines[-1][1:])["ts"] > 0
