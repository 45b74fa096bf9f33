import json
import os
import pty
import random
import subprocess
import zipfile
from contextlib import suppress
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import bridge
from bridge import files
from tests.support.common import ROOT, MiB
from tests.support.observe import is_empty
from tests.support.processes import BRIDGE, cli, python, small_files
from tests.unit.codecs.test_arrow import GOLD_FILES

TENSORS = {
    "weight": np.arange(24, dtype="f4").reshape(2, 3, 4),
    "file": np.array(7),
    "é,\n": np.zeros((0, 3), "u1"),
    "flags": np.array([True, False, True]),
}
TABLE = pa.table(
    {"n": [1, None, 3], "s": ["a", "b", None], "l": [[1], [], None]}, metadata={"k": "v"}
).append_column("d", pa.array(["x", "y", "x"]).dictionary_encode())


def write_ipc(new, **options):
    def write(path, table):
        with new(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
            writer.write_table(table)

    return write


# How each format's own library writes and reads it
FORMATS = {
    ".npy": (np.save, np.load),
    ".npz": (lambda path, tree: write_npz(path, tree), lambda path: dict(np.load(path))),
    ".safetensors": (lambda p, t: safetensors.numpy.save_file(t, p), safetensors.numpy.load_file),
    ".arrow": (write_ipc(pa.ipc.new_file), lambda path: pa.ipc.open_file(path).read_all()),
    ".feather": (
        write_ipc(pa.ipc.new_file, compression="lz4"),
        lambda path: pa.ipc.open_file(path).read_all(),
    ),
    ".arrows": (write_ipc(pa.ipc.new_stream), lambda path: pa.ipc.open_stream(path).read_all()),
    ".parquet": (lambda path, table: pq.write_table(table, path, 2), pq.read_table),
}


def write_npz(path, tree):
    np.savez_compressed(path, **{key: x for key, x in tree.items() if key != "file"})


def sample(suffix):
    tree = {key: x for key, x in TENSORS.items() if (key, suffix) != ("file", ".npz")}
    return {".npy": tree["weight"], ".npz": tree, ".safetensors": tree}.get(suffix, TABLE)


def assert_same(found, expected):
    if isinstance(expected, pa.Table):
        assert found.to_pydict() == expected.to_pydict() and found.schema == expected.schema
        assert found.schema.metadata == expected.schema.metadata
    elif isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            assert_same(found[key], expected[key])
    else:
        np.testing.assert_array_equal(found, expected, strict=True)


def put(client, path):
    return files.put(client, path, None, None, lambda _: None)


def get(client, ref, path):
    return files.get(client, ref.ref, path, lambda _: None)


@pytest.mark.parametrize("suffix", FORMATS)
def test_each_format_goes_in_and_comes_out(any_client, tmp_path, suffix):
    (write, read), value, shares = FORMATS[suffix], sample(suffix), []
    write(source := tmp_path / f"in{suffix}", value)
    ref = files.put(any_client, source, None, None, shares.append)
    assert_same(any_client.get(ref), value)
    assert 0.2 < sum(shares) < 1.001
    get(any_client, ref, copy := tmp_path / f"out{suffix.upper()}")
    assert_same(read(copy), value)
    assert sorted(tmp_path.iterdir()) == [source, copy]


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
@pytest.mark.parametrize(
    "array",
    [
        np.asfortranarray(TENSORS["weight"]),
        np.arange(3, dtype=">i2"),
        np.array([(1, "ab")], [("温度", "f8"), ("s", "U2")]),
        np.array(["2020-01-01"], "M8[s]"),
        np.array(1.5),
    ],
)
def test_numpys_other_forms(any_client, tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    np.savez(tmp_path / "a.npz", array)
    assert_same(any_client.get(ref := put(any_client, tmp_path / "a.npy")), array)
    assert_same(any_client.get(put(any_client, tmp_path / "a.npz"))["arr_0"], array)
    get(any_client, ref, tmp_path / "b.npy")
    assert_same(np.load(tmp_path / "b.npy"), array)


def test_safetensors_keeps_pytorchs_dtypes_and_its_metadata(any_client, tmp_path):
    dtypes = (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.int16)
    tensors = {str(dtype): torch.tensor([1.0, 2, 3]).to(dtype) for dtype in dtypes}
    safetensors.torch.save_file(tensors, tmp_path / "a.safetensors", {"format": "pt"})
    get(any_client, ref := put(any_client, tmp_path / "a.safetensors"), tmp_path / "b.safetensors")
    with safetensors.safe_open(tmp_path / "b.safetensors", "pt") as file:
        assert file.metadata() == ref.metadata == {"format": "pt"}
        for key, shared in any_client.get(ref, framework="torch").items():
            for found in (shared, file.get_tensor(key)):
                assert (str(found.dtype), found.float().tolist()) == (key, [1, 2, 3])


def test_safetensors_f4(any_client, tmp_path):
    if not hasattr(torch, "float4_e2m1fn_x2"):
        pytest.skip("this PyTorch has no 4-bit floats")
    bits = torch.arange(6, dtype=torch.uint8).reshape(2, 3)
    safetensors.torch.save_file(
        {"x": bits.view(torch.float4_e2m1fn_x2)}, a := tmp_path / "a.safetensors"
    )
    found = any_client.get(ref := put(any_client, a), framework="torch")["x"]
    assert found.dtype == torch.float4_e2m1fn_x2 and torch.equal(found.view(torch.uint8), bits)
    for source in (ref, any_client.put({"x": found})):
        get(any_client, source, b := tmp_path / "b.safetensors")
        assert b.read_bytes() == a.read_bytes()
    with pytest.raises(bridge.UnsupportedType, match="cannot hold float4"):
        get(any_client, ref, tmp_path / "a.npz")


def test_safetensors_with_long_metadata_and_big_endian_tensors(any_client, tmp_path):
    metadata, a, b = {"tags": "x" * 2 * MiB}, tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    safetensors.numpy.save_file({"x": np.ones(2)}, a, metadata)
    get(any_client, put(any_client, a), b)
    with safetensors.safe_open(b, "np") as file:
        assert (file.metadata(), file.keys()) == (metadata, ["x"])
    get(any_client, any_client.put({"x": np.arange(3, dtype=">i4")}), b)
    assert_same(safetensors.numpy.load_file(b), {"x": np.arange(3, dtype="i4")})


@pytest.mark.filterwarnings("ignore:Stored array in format 2.0")
def test_what_else_numpy_loads(any_client, tmp_path):
    wide = np.zeros(2, [(f"field number {n}", "u1") for n in range(3000)])
    with open(tmp_path / "a.npz", "wb") as one, open(tmp_path / "b.npy", "wb") as many:
        np.save(one, wide), np.savez(many, x=np.ones(2))
    assert_same(any_client.get(put(any_client, tmp_path / "a.npz")), wide)
    with zipfile.ZipFile(tmp_path / "b.npy", "a") as archive:
        archive.writestr("notes.txt", "text"), archive.writestr("folder/", "")
    expected = dict(np.load(tmp_path / "b.npy"))
    assert_same(any_client.get(ref := put(any_client, tmp_path / "b.npy")), expected)
    get(any_client, ref, tmp_path / "c.npz")
    assert_same(dict(np.load(tmp_path / "c.npz")), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_feathers_first_version(any_client, tmp_path):
    feather.write_feather(TABLE.drop_columns("l"), path := tmp_path / "a.feather", version=1)
    assert_same(any_client.get(put(any_client, path)), feather.read_table(path))


def test_numbers_out_of_their_types_range_are_no_damage(any_client, tmp_path):
    dates = pa.array([1, 86_400_001]).view(pa.date64())
    money = pa.array([Decimal(12345)] * 2, pa.decimal128(9)).view(pa.decimal128(2))
    nested = pa.ListArray.from_arrays([0, 1, 2], pa.StructArray.from_arrays([dates], ["d"]))
    table = pa.table({"dates": dates, "money": money, "nested": nested})
    FORMATS[".arrow"][0](path := tmp_path / "a.arrow", table)
    assert any_client.get(put(any_client, path)).equals(table)


@pytest.mark.parametrize("path", GOLD_FILES, ids=lambda path: path and path.stem)
def test_arrows_own_files(any_client, tmp_path, path):
    (link := tmp_path / "a.arrows").symlink_to(path)
    get(any_client, put(any_client, link), copy := tmp_path / "b.arrows")
    assert pa.ipc.open_stream(copy).read_all().equals(pa.ipc.open_stream(path).read_all(), True)


def test_an_encrypted_file_is_not_called_damaged(attached, tmp_path):
    (path := tmp_path / "a.parquet").write_bytes(b"PARE" + bytes(99) + b"PARE")
    with pytest.raises(bridge.UnsupportedType, match="encrypted"):
        put(attached, path)


@pytest.mark.parametrize("suffix", [".parquet", ".arrow", ".arrows"])
def test_a_frame_is_written_as_its_own_library_would(any_client, tmp_path, suffix):
    words, path = ["b", "a", None], tmp_path / f"a{suffix}"
    frame = pl.DataFrame(
        {
            "category": pl.Series(words, dtype=pl.Categorical),
            "enum": pl.Series(words, dtype=pl.Enum(["b", "unused", "a"])),
            "nested": pl.Series([words] * 3, dtype=pl.List(pl.Categorical)),
            "array": pl.Series([[1, 2]] * 3, dtype=pl.Array(pl.Int8, 2)),
            "text": words,
        }
    )
    read = {".parquet": pl.read_parquet, ".arrow": pl.read_ipc, ".arrows": pl.read_ipc_stream}
    for value in (frame, frame["enum"]):
        get(any_client, any_client.put(value), path)
        assert (found := read[suffix](path)).equals(pl.DataFrame(value))
        assert found.schema == pl.DataFrame(value).schema
    if suffix != ".arrows":
        times = pd.date_range("2020", periods=3, tz="Asia/Tokyo")
        frame = pd.DataFrame(
            {"c": pd.Categorical(words), "t": times}, pd.Index([5, 6, 9], name="i")
        )
        get(any_client, any_client.put(frame), path)
        read = pd.read_parquet if suffix == ".parquet" else pd.read_feather
        pd.testing.assert_frame_equal(read(path), frame)
        get(any_client, any_client.put(frame["t"].rename(None)), path)
        pd.testing.assert_frame_equal(read(path), frame["t"].to_frame("values"))


def test_a_nested_tree_is_written_by_its_paths(any_client, tmp_path):
    ref = any_client.put({"a": [TENSORS["weight"].T], "file": 3})
    for suffix in (".npz", ".safetensors"):
        get(any_client, ref, path := tmp_path / f"a{suffix}")
        assert_same(FORMATS[suffix][1](path), {"a.0": TENSORS["weight"].T, "file": np.array(3)})


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_damaged_file_is_named_and_leaves_nothing(attached, tmp_path, suffix):
    FORMATS[suffix][0](path := tmp_path / f"bad{suffix}", sample(suffix))
    whole, chance = path.read_bytes(), random.Random(0)
    for data in (b"", b"no such thing" * 9, whole[:20], whole[:-30]):
        path.write_bytes(data)
        with pytest.raises(bridge.BadRequest, match=rf"bad\{suffix}: it is damaged"):
            put(attached, path)
    for _ in range(100):
        data = bytearray(whole)
        data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        path.write_bytes(data)
        with suppress(bridge.BridgeError):
            attached.get(put(attached, path), take=True)
    assert is_empty(attached)


def test_pickled_objects_are_refused(attached, tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}]))
    with pytest.raises(bridge.UnsupportedType, match="unpickles nothing"):
        put(attached, tmp_path / "a.npy")


@pytest.mark.parametrize(
    ("value", "suffix", "cause"),
    [
        (TABLE, ".npy", "holds a Table"),
        (np.ones(3), ".parquet", "holds a ndarray"),
        ({"a": np.ones(3), "b": "text"}, ".npz", "'b' is a str"),
        ({"a.b": 1, "a": {"b": 2}}, ".safetensors", "both be called"),
        (torch.ones(3, dtype=torch.bfloat16), ".npy", "cannot hold bfloat16"),
        (
            pa.table({"i": pa.array([(1, 2, 3)], pa.month_day_nano_interval())}),
            ".parquet",
            "arrows",
        ),
    ],
)
def test_a_failed_get_leaves_the_old_file(attached, tmp_path, value, suffix, cause):
    (path := tmp_path / f"old{suffix}").write_text("old")
    with pytest.raises(bridge.BridgeError, match=cause):
        get(attached, attached.put(value), path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


@pytest.mark.parametrize("suffix", [".npz", ".arrow", ".parquet"])
def test_a_full_disk_leaves_no_file(worker, attached, tmp_path, suffix):
    values = np.arange(100_000)
    attached.put(values if suffix == ".npz" else pa.table({"a": values}), name="x")
    flags = ("--endpoint", worker.endpoint, "-o", tmp_path / f"x{suffix}")
    result = cli("get", "x", *flags, **small_files(4096))
    assert result.returncode == 1 and not list(tmp_path.iterdir())
    assert result.stderr.endswith("cannot write it: File too large\n"), result.stderr


def test_the_commands(worker, attached, tmp_path):
    def run(*arguments):
        return cli(*arguments, "--endpoint", worker.endpoint, cwd=tmp_path)

    np.save(tmp_path / "a.npy", TENSORS["weight"])
    ref_id = run("put", "a.npy", "--name", "w").stdout.strip()
    assert attached.lookup("w").ref == ref_id
    assert json.loads(run("put", "a.npy", "--json", "--ttl-s", "0").stdout)["shape"] == [2, 3, 4]
    assert run("get", ref_id, "-o", "b.npy").returncode == 0
    assert (tmp_path / "a.npy").read_bytes() == (tmp_path / "b.npy").read_bytes()
    assert run("close", "w", "w").stderr == "Closed 'w', of 96 B\n'w' is not open\n"
    for arguments, cause in (
        (("get", "w", "-o", "c.npy"), "no open handle 'w'"),
        (("put", "none.npy"), "none.npy: cannot read it: No such file"),
        (("put", "a.csv"), ".parquet"),
    ):
        assert (result := run(*arguments)).returncode == 1 and cause in result.stderr
    assert is_empty(attached) and len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".safetensors", ".arrow", ".parquet"])
@pytest.mark.slow
def test_peak_memory_is_near_one_copy(module_worker, tmp_path, suffix):
    values, path = np.arange(48 * MiB), tmp_path / f"a{suffix}"
    if suffix in (".npz", ".parquet"):
        np.savez(path, values) if suffix == ".npz" else pq.write_table(
            pa.table({"a": values}), path
        )
    else:
        forms = {".npy": values, ".safetensors": {"a": values}}
        FORMATS[suffix][0](path, forms.get(suffix) if suffix in forms else pa.table({"a": values}))
    code = f"""
        import pathlib, re, bridge, bridge.files.tables
        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
        client, path = bridge.connect({module_worker.endpoint!r}), pathlib.Path({str(path)!r})
        before = peak()
        ref = bridge.files.put(client, path, None, None, id)
        client.close(ref)
        print(peak() - before)
    """
    copies = int(python(code).stdout) / values.nbytes
    path.unlink()
    assert 0.9 < copies < 1.3


def test_long_work_shows_a_bar_on_a_terminal(module_worker, tmp_path):
    np.save(tmp_path / "[red].npy", np.ones(MiB))
    ours, theirs = pty.openpty()
    code = "from bridge import cli; cli.terminal._LONG_S = 0; cli.main()"
    flags = ["put", tmp_path / "[red].npy", "--endpoint", module_worker.endpoint]
    environment = os.environ | {"TERM": "xterm"}
    subprocess.run([BRIDGE[0], "-c", code, *flags], stderr=theirs, cwd=ROOT, env=environment)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        shown = terminal.read(1 << 16)
    assert b"Reading [red].npy" in shown and b"100%" in shown
