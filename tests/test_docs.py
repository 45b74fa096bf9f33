"""The examples, the manual's Python snippets and the benchmark all run."""

import os
import re
import subprocess
import sys

import pytest

from benchmarks.systems import SYSTEMS
from tests.support import ROOT, cli, python

PAGES = {
    page.name: "\n".join(snippets)
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    if (
        snippets := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    )
}
GPU_PAGE = PAGES.pop("gpu.md")  # run by the GPU tests


def run(*arguments):
    return subprocess.check_output([sys.executable, *arguments], text=True, cwd=ROOT)


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_snippets_run_in_order(page, short_dir):
    environment = os.environ | {"XDG_RUNTIME_DIR": short_dir}
    result = python(PAGES[page], env=environment)
    cli("stop", env=environment)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("example", "output"),
    [
        ("tensor/batches.py", "0 shared 0.0\n1 shared 786432.0\n2 shared 1572864.0\n"),
        ("tree/weights.py", "4 readers agree, on one copy of 2 MiB\n"),
        ("pipelines/actors.py", "16 actors ended with {10.0}\n"),
        ("pipelines/loader.py", f"{list(range(0, 20, 2))}\n"),
        ("pipelines/camera.py", "inference ended on frame 100; the logger saw 100 frames\n"),
        (
            "pipelines/model_server.py",
            '{"shares": [0.25, 0.75]}\n{"error": "the input is empty"}\n',
        ),
        ("table/later_reader.py", "{'city': ['Oslo', 'Lima'], 'rain_mm': [763, 16]}\n"),
    ],
)
def test_examples(example, output):
    assert run(ROOT / "examples" / example) == output


def test_the_benchmark_rebuilds_the_docs(tmp_path):
    (tmp_path / "docs").mkdir()
    for page in ("README.md", "docs/performance.md"):  # without their tables
        (tmp_path / page).write_text(re.sub(r"(?m)^\|.*\n", "", (ROOT / page).read_text()))
    run("-m", "benchmarks", "--rounds", "1", "--seconds", "0.01", "--write", tmp_path)
    report = (tmp_path / "docs/performance.md").read_text()
    for system in SYSTEMS.keys() - {"Plasma"}:
        assert re.search(rf"^\| {system} \| [\d,]+ / [\d,]+ \|", report, re.MULTILINE)
    verdicts = re.compile(r"^(?!.*(?:Plasma|Elixir)).*\| (?:met|missed) \|$", re.MULTILINE)
    published = (ROOT / "docs/performance.md").read_text()
    assert len(verdicts.findall(report)) == len(verdicts.findall(published)) > 0
    assert "| Bridge, written in place |" in (tmp_path / "README.md").read_text()
    assert "64 MiB" in (tmp_path / "docs/handoff.svg").read_text()
