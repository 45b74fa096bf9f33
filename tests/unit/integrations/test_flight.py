"""`bridge flight`, as a plain `pyarrow.flight` client sees it."""

import json
import subprocess

import ml_dtypes
import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pytest
from distributed import Security
from pyarrow import flight

import bridge
from tests.support.common import MiB, eventually
from tests.support.observe import is_empty
from tests.support.processes import BRIDGE, Peer, cli

TOKEN = "0123456789abcdef0123"
TABLE = pa.table({"n": [1, None, 3], "s": ["a", "é", None]}, metadata={"from": "test"})
path = flight.FlightDescriptor.for_path


@pytest.fixture
def start(command, stack):
    def start(worker, *flags, **options):
        flags = flags or ["--insecure"]
        process = command("flight", "--port", "0", "--endpoint", worker.endpoint, *flags)
        assert process.greeting.startswith("Serving"), process.greeting + process.stderr.read()
        process.url = process.greeting.split()[-1]
        return process, stack.enter_context(flight.connect(process.url, **options))

    return start


@pytest.fixture(scope="module")
def shared_server(module_worker):
    command = [*BRIDGE, "flight", "--insecure", "--port", "0", "--endpoint", module_worker.endpoint]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process.stderr.readline().split()[-1]
        finally:
            process.terminate()


@pytest.fixture
def remote(shared_server):
    """With the message limit that gRPC has by default in other languages."""
    limit = [("grpc.max_receive_message_length", 4 * MiB)]
    with flight.connect(shared_server, generic_options=limit) as client:
        yield client


@pytest.fixture
def local(module_worker):
    with bridge.connect(module_worker.endpoint) as client:
        yield client
        for name in client.names():
            client.close(name)


def get(remote, name):
    return remote.do_get(flight.Ticket(name)).read_all()


def put(remote, name, table):
    writer, _ = remote.do_put(path(name), table.schema)
    with writer:
        writer.write_table(table)


def test_list_describe_get_put_and_remove(local, remote, shared_server):
    assert shared_server.startswith("grpc://127.0.0.1:")
    local.put(TABLE, name="a/table")
    local.put(np.ones((5, 2), "float32"), name="a/tensor")
    local.put({"a": 1}, name="a/tree")
    unnamed = local.put(TABLE)
    put(remote, "uploaded", TABLE)
    assert local.get("uploaded").equals(TABLE, check_metadata=True)
    listed = {info.descriptor.path[0]: info for info in remote.list_flights()}
    assert [*listed] == [b"a/table", b"a/tensor", b"uploaded"]
    assert len([*remote.list_flights(b"a/")]) == 2
    for info in listed.values():
        table = remote.do_get(info.endpoints[0].ticket).read_all()
        assert (info.schema, info.total_records) == (table.schema, table.num_rows)
        assert remote.get_schema(info.descriptor).schema == table.schema
    for descriptor in (path("a", "table"), flight.FlightDescriptor.for_command("a/table")):
        assert remote.get_flight_info(descriptor).schema.equals(TABLE.schema, check_metadata=True)
    assert [action.type for action in remote.list_actions()] == ["remove"]
    list(remote.do_action(("remove", b"uploaded")))
    assert "uploaded" not in local.names()
    for name, error, text in [
        ("uploaded", KeyError, "uploaded"),
        ("a/tree", pa.ArrowInvalid, "only tables and tensors"),
        (unnamed.ref, pa.ArrowInvalid, "taken for an id"),
        (b"\xff", pa.ArrowInvalid, "valid Unicode"),
    ]:
        with pytest.raises(error, match=text):
            get(remote, name)
        with pytest.raises(error, match=text):
            list(remote.do_action(("remove", name if isinstance(name, bytes) else name.encode())))
    local.close(unnamed)


def words(*texts):
    return pa.table({"d": pa.array(texts * 40_000).dictionary_encode()})


TABLES = {
    "empty": words("a").slice(0, 0),
    "no columns": pa.table({}),
    "dictionaries that change": pa.concat_tables([words("a", "b"), words("c", "d")]),
    "large": pa.table({"n": np.arange(2 * MiB)}),
    "uneven rows": pa.table({"s": [""] * 100_000 + ["x" * MiB] * 9}),
    "views": pa.table({"s": pa.array([f"{n:0100}" for n in range(100_000)], pa.string_view())}),
}


@pytest.mark.parametrize("case", TABLES)
def test_a_table_comes_back_as_it_was(local, remote, case):
    local.put(table := TABLES[case], name="out")
    assert get(remote, "out") == table
    put(remote, "in", table)
    assert local.get("in") == table


def test_frames_and_columns_are_tables(local, remote):
    local.put(frame := pd.DataFrame({"a": [1.5, 2]}, index=["x", "y"]), name="frame")
    local.put(pa.array([1, 2]), name="column")
    assert get(remote, "frame").to_pandas().equals(frame)
    assert get(remote, "column").to_pydict() == {"values": [1, 2]}


TENSORS = {
    "images": np.arange(6 * MiB, dtype="float32").reshape(-1, 3, 32, 32),
    "scalar": np.array(5),
    "empty": np.ones((3, 0, 2)),
    "bool": np.arange(21).reshape(7, 3) % 2 == 0,
    "fortran": np.asfortranarray(np.arange(12).reshape(3, 4)),
    "bfloat16": np.arange(4).astype(ml_dtypes.bfloat16),
    "complex": np.arange(4).reshape(2, 2) * 1j,
    "big-endian": np.arange(4, dtype=">i4"),
    "dates": np.arange(3).astype("datetime64[s]"),
    "records": np.array([(1, 2.5)], [("a", "i2"), ("b", "f8")]),
    "one long row": np.arange(9 * MiB).reshape(1, -1, 1024),
}


@pytest.mark.parametrize("case", TENSORS)
def test_so_does_a_tensor(local, remote, case):
    local.put(tensor := TENSORS[case], name="out")
    table = get(remote, "out")
    assert json.loads(table.schema.metadata[b"bridge.shape"]) == [*tensor.shape]
    if case == "images":
        assert np.array_equal(table["values"].combine_chunks().to_numpy_ndarray(), tensor)
    put(remote, "in", table)
    np.testing.assert_array_equal(local.get("in"), tensor, strict=True)


def as_tensor(column, shape, **more):
    return pa.table({"x": column}, metadata={"bridge.shape": shape, **more})


def test_a_flat_column_and_a_shape_make_a_tensor(local, remote):
    put(remote, "t", as_tensor(pa.array(range(7), pa.int16())[1:], "[2, 3]"))
    assert local.get("t").dtype == "int16" and local.get("t").tolist() == [[1, 2, 3], [4, 5, 6]]


def bad_strings():
    buffers = [None, pa.py_buffer(np.array([0, 9, 2], "int32")), pa.py_buffer(b"ab")]
    return pa.table({"s": pa.Array.from_buffers(pa.string(), 2, buffers)})


BAD = {
    "offset": bad_strings,
    "short of": lambda: as_tensor([1, 2], "[3]"),
    "more elements": lambda: as_tensor([1, 2], "[1]"),
    r"than its shape, \(0": lambda: as_tensor([1, 2], "[0]"),
    "nulls": lambda: as_tensor([1, None], "[2]"),
    "not valid": lambda: as_tensor([1], "one"),
    "zero or more": lambda: as_tensor([1], "[-1]"),
    "not a supported element": lambda: as_tensor([1], "[1]", **{"bridge.dtype": "object"}),
    "has elements of": lambda: as_tensor([1], "[1]", **{"bridge.dtype": "float64"}),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_upload_changes_nothing(local, remote, cause):
    ref = local.put(TABLE, name="kept")
    with pytest.raises(pa.ArrowInvalid, match=f"(?i){cause}"):
        put(remote, "kept", BAD[cause]())
    assert local.lookup("kept") == ref


@pytest.mark.parametrize("metadata", [None, {"bridge.shape": f"[{4 * MiB}]"}])
def test_uploads_are_held_to_the_size_limit(serve, start, stack, metadata):
    _, remote = start(worker := serve(max_bytes="4MiB"))
    with pytest.raises(pa.ArrowInvalid, match="max_bytes"):
        put(remote, "big", pa.table({"n": np.arange(4 * MiB)}, metadata=metadata))
    assert is_empty(stack.enter_context(bridge.connect(worker.endpoint)))


@pytest.mark.parametrize("metadata", [None, {"bridge.shape": f"[{MiB}]"}])
def test_an_upload_whose_client_dies_leaves_nothing(
    worker, attached, start, stack, metadata, tmp_path, monkeypatch
):
    (tmp_path / "spool").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "spool"))
    process, _ = start(worker)
    sender = stack.enter_context(Peer())
    sender(f"""
        import pyarrow as pa, pyarrow.flight as flight
        table = pa.table({{"n": np.arange({MiB})}}, metadata={metadata})
        remote = flight.connect({process.url!r})
        writer, reader = remote.do_put(flight.FlightDescriptor.for_path("t"), table.schema)
        writer.write_table(table)
    """)

    def is_taking_it():
        files = subprocess.run(["ls", "-l", f"/proc/{process.pid}/fd"], capture_output=True).stdout
        return not is_empty(attached) or bytes(tmp_path) + b"/spool/" in files

    eventually(is_taking_it)
    sender.kill()
    eventually(lambda: not is_taking_it())
    assert attached.names() == []


def test_peak_memory_does_not_grow_with_the_value(attached, worker, start):
    process, remote = start(worker)

    def private():
        memory = psutil.Process(process.pid).memory_info()
        return memory.rss - memory.shared

    attached.put(large := np.ones((8192, 3072)).T, name="large")  # each batch has to be packed
    before = private()
    sizes = [private() for _ in remote.do_get(flight.Ticket("large"))]
    assert len(sizes) > 50 and max(sizes) - before < large.nbytes / 3


def test_a_listing_leaves_spilled_values_on_the_disk(serve, start, stack, tmp_path):
    worker = serve(capacity="20MiB", data_dir=tmp_path)
    local, (_, remote) = stack.enter_context(bridge.connect(worker.endpoint)), start(worker)
    for name in "abcd":
        local.put(pa.table({"n": np.arange(MiB)}), name=name)
    rows = [info.total_records for info in remote.list_flights()]
    assert rows[0] == -1 and rows[-1] == MiB
    assert remote.get_flight_info(path("a")).total_records == MiB


def test_it_ends_although_a_client_has_stalled(worker, attached, start):
    process, remote = start(worker)
    attached.put(np.ones(128 * MiB, "uint8"), name="large")
    reader = remote.do_get(flight.Ticket("large"))
    process.terminate()
    assert process.wait(60) == 0
    with pytest.raises(flight.FlightError):
        reader.read_all()


@pytest.fixture
def secrets(tmp_path):
    made = Security.temporary()
    texts = {"tls-cert": made.tls_worker_cert, "tls-key": made.tls_worker_key, "token-file": TOKEN}
    for name, text in texts.items():  # as an editor on Windows saves them
        (tmp_path / name).write_text(text + "\n", "utf-8-sig", newline="\r\n")
    return {name: tmp_path / name for name in texts}, made.tls_worker_cert.encode()


def flags_of(files):
    return [f"--{name}={file}" for name, file in files.items()]


def test_tls_and_a_token(worker, attached, start, secrets):
    files, certificate = secrets
    trust = {"tls_root_certs": certificate, "override_hostname": "dask-internal"}
    process, remote = start(worker, *flags_of(files), **trust)
    attached.put(TABLE, name="t")

    def with_header(header):
        return flight.FlightCallOptions(headers=[header] if header else [])

    for header in (
        (b"authorization", f"Bearer {TOKEN}".encode()),
        remote.authenticate_basic_token(b"anyone", TOKEN.encode()),
    ):
        assert remote.do_get(flight.Ticket("t"), with_header(header)).read_all() == TABLE
    for header in (None, (b"authorization", b"Bearer wrong"), (b"authorization", b"Basic !")):
        for call in (
            lambda options: remote.do_get(flight.Ticket("t"), options).read_all(),
            lambda options: list(remote.list_flights(b"", options)),
            lambda options: list(remote.do_action(("remove", b"t"), options)),
            lambda options: remote.do_put(path("t"), TABLE.schema, options)[0].close(),
        ):
            with pytest.raises(flight.FlightUnauthenticatedError):
                call(with_header(header))
    with pytest.raises(flight.FlightUnavailableError):
        get(flight.connect(process.url.replace("+tls", "")), "t")
    assert attached.get("t") == TABLE


def test_what_it_refuses_to_start_with(worker, start, secrets, tmp_path):
    files, _ = secrets
    (short := tmp_path / "short").write_text("secret")
    taken = start(worker)[0].url.rpartition(":")[2]
    for flags, cause in [
        ([], "or else --insecure"),
        (flags_of(files)[:2], "or else --insecure"),
        (flags_of(files)[::2], "go together"),
        (flags_of(files | {"token-file": short}), "at least 16"),
        (flags_of(files | {"tls-key": short}), "expected a PEM"),
        (["--insecure", "--port", taken], "cannot serve at"),
    ]:
        result = cli("flight", "--endpoint", worker.endpoint, *flags)
        assert result.returncode == 1 and cause in result.stderr.splitlines()[-1]
        assert "secret" not in result.stderr
