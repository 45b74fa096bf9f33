import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from matplotlib import cbook
from packaging.requirements import Requirement
from PIL import Image

import bridge._native
from tests.support.common import ROOT
from tests.support.processes import cli


def run(example, *arguments, python=sys.executable):
    return subprocess.check_output([python, ROOT / "examples" / example, *arguments], text=True)


@pytest.fixture
def default_worker(short_dir, monkeypatch):
    monkeypatch.setenv("BRIDGE_RUNTIME_DIR", short_dir)
    yield
    cli("stop")


@pytest.mark.parametrize(
    ("example", "output"),
    [
        ("tensor/batches.py", "0 shared 0.0\n1 shared 786432.0\n2 shared 1572864.0\n"),
        ("tree/weights.py", "4 readers agree, on one copy of 2 MiB\n"),
        ("serving/swap.py", "No request failed, and the answers were [1, 4, 9]\n"),
        ("pipelines/actors.py", "16 actors ended with {10.0}\n"),
        ("pipelines/loader.py", f"{list(range(0, 20, 2))}\n"),
        ("pipelines/camera.py", "inference ended on frame 100; the logger saw 100 frames\n"),
        (
            "pipelines/model_server.py",
            '{"shares": [0.25, 0.75]}\n{"error": "the input is empty"}\n',
        ),
        ("table/later_reader.py", "{'city': ['Oslo', 'Lima'], 'rain_mm': [763, 16]}\n"),
        ("telemetry/copies.py", "{'staged': 1000, 'disabled': 500} lost: 0\n"),
    ],
)
def test_those_that_run_alone(example, output):
    assert run(example) == output


def test_a_fastapi_front_ends_requests_are_batched():
    answers, batches = run("serving/batching.py").split(" right answers, in ")
    assert answers == "256" and 8 <= int(batches.removesuffix(" batches\n")) < 256


def test_a_search_services_workers_share_what_they_load():
    try:
        hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    except OSError as error:
        pytest.skip(f"the model cannot be fetched: {error}")
    command = [sys.executable, ROOT / "examples/search/demo.py", "2"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    found, shared_mib = done.stdout.removesuffix(" MiB\n").split(", and share ")
    assert found == "2 workers found {'red wooden chair'}" and "FallbackWarning" not in done.stderr
    assert 95 <= int(shared_mib) < 110  # one copy of the weights, the index and the products


def test_a_frame_is_kept_across_interpreters(default_worker):
    assert run("table/kept_frame.py") == "kept 152 MiB\n"
    assert run("table/kept_frame.py") == "10,000,000 rows, for 0 MiB of new memory\n"


def test_a_second_training_job_decodes_nothing(default_worker, tmp_path):
    for number in range(20):
        Image.effect_noise((300, 200), 64).save(tmp_path / f"{number}.jpg")
    for count in (20, 0):
        expected = f"Trained on 20 images for 2 epochs, and decoded {count}\n"
        assert run("caching/train.py", tmp_path) == expected


def environment_with(folder, package):
    """A virtual environment with links to that package, Bridge, and what they require."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    native = Path(bridge._native.__file__)
    (packages / "bridge").mkdir()
    (packages / "bridge" / native.name).symlink_to(native)  # the sources are on PYTHONPATH
    wanted = [package, "msgspec", "numpy", "pyarrow", "psutil", "pyzmq", "xxhash"]
    for name in wanted:
        found = metadata.distribution(name)
        needs = map(Requirement, found.requires or ())
        wanted += [n.name for n in needs if not n.marker and n.name not in wanted]
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            (packages / top).symlink_to(found.locate_file(top))
    return folder / "bin/python"


def test_polars_feeds_duckdb_in_another_environment(default_worker, tmp_path):
    writer, reader = (environment_with(tmp_path / name, name) for name in ("polars", "duckdb"))
    for python, absent in ((writer, "duckdb"), (reader, "polars")):
        assert subprocess.run([python, "-c", f"import {absent}"], capture_output=True).returncode
    run("environments/write.py", python=writer)
    assert run("environments/query.py", python=reader) == "[('Lima', 11), ('Oslo', 8)]\n"


def test_the_image_pipeline_agrees_with_one_process(tmp_path):
    try:
        hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except OSError as error:
        pytest.skip(f"the model cannot be fetched: {error}")
    portrait = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    Image.effect_noise((300, 200), 64).save(noise := tmp_path / "noise.png")
    first, second = run("vision/pipeline.py", portrait, noise).splitlines()
    worn = ("class 457;", "class 652;")  # a bow tie, and a military uniform
    assert [any(label in line for label in worn) for line in (first, second)] == [True, False]
    assert first.endswith("one process: True") and second.endswith("one process: True")
