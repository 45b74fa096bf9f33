import re
import subprocess
import sys

import pytest

from benchmarks import isolated
from benchmarks.systems import SYSTEMS
from tests.support.common import ROOT


def test_the_benchmark_rebuilds_the_docs(tmp_path):
    (tmp_path / "docs").mkdir()
    for page in ("README.md", "docs/performance.md"):  # without their tables
        (tmp_path / page).write_text(re.sub(r"(?m)^\|.*\n", "", (ROOT / page).read_text()))
    options = ["--rounds", "1", "--seconds", "0.01", "--write", tmp_path]
    subprocess.check_output([sys.executable, "-m", "benchmarks", *options], cwd=ROOT)
    report = (tmp_path / "docs/performance.md").read_text()
    for system in SYSTEMS.keys() - {"Plasma", "Ray"}:
        assert re.search(rf"^\| {system} \| [\d,]+ / [\d,]+ \|", report, re.MULTILINE)

    def rows(page):
        workloads = page[page.index("<!-- workloads -->") : page.index("<!-- profile -->")]
        return re.findall(r"^\|(?!.*(?:Elixir|SPDL|\| Ray \|)).*\d.* \|$", workloads, re.MULTILINE)

    assert len(rows(report)) == len(rows((ROOT / "docs/performance.md").read_text())) > 0
    assert "| Bridge, written in place |" in (tmp_path / "README.md").read_text()
    assert "64 MiB" in (tmp_path / "docs/handoff.svg").read_text()


def test_the_check_that_ray_starts_behind_refuses_any_network_but_loopback():
    if not (prefix := isolated.prefix()):
        pytest.skip("this system allows no network namespace")
    check = [sys.executable, "-c", "from benchmarks import isolated; isolated.require()"]
    subprocess.run([*prefix, *check], cwd=ROOT, check=True)
    link = 'ip link add one type veth peer name two || exit 77; ip link set one up && exec "$@"'
    done = subprocess.run([*prefix, "sh", "-c", link, "sh", *check], cwd=ROOT, capture_output=True)
    if done.returncode == 77:
        pytest.skip("this system allows no veth link")
    assert b"no network but loopback, and one is up" in done.stderr
