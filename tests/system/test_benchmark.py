import re
import subprocess
import sys

import pytest

from benchmarks import hosts, isolated
from benchmarks.systems import SYSTEMS
from tests.support.common import ROOT

pytestmark = pytest.mark.release

OF_THE_SERVICE = ("service", "lookups", "searches", "sessions")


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
        workloads = re.sub(r"(?s)## Loading once.*## Where the peers win", "", workloads)
        return re.findall(r"^\|(?!.*(?:Elixir|SPDL|\| Ray \|)).*\d.* \|$", workloads, re.MULTILINE)

    assert len(rows(report)) == len(rows((ROOT / "docs/performance.md").read_text())) > 0
    assert "| Bridge, written in place |" in (tmp_path / "README.md").read_text()
    assert "64 MiB" in (tmp_path / "docs/handoff.svg").read_text()


@pytest.mark.parametrize(
    "table",
    [
        *("models", "restarts", "hits", "caches", "spilling", "persistence", "channels", "dask"),
        *OF_THE_SERVICE,
        "training",
    ],
)
def test_so_do_the_other_benchmarks(table, tmp_path):
    (tmp_path / "docs").mkdir()
    (page := tmp_path / "docs/performance.md").write_text(f"<!-- {table} -->\n")
    others = {"channels": ["benchmarks.channels"], "dask": ["benchmarks.cluster"]}
    others["training"] = ["benchmarks.training"]
    others |= {name: ["benchmarks.service", "--only", name] for name in OF_THE_SERVICE}
    module = others.get(table, ["benchmarks.keeping", "--only", table])
    if table == "dask" and (reason := hosts.why_not()):
        pytest.skip(reason)
    command = [sys.executable, "-m", *module, "--scale", "0.02", "--write", tmp_path]
    done = subprocess.run(command, cwd=ROOT, stderr=subprocess.PIPE, text=True)
    if done.returncode and "hf_hub_download" in done.stderr:
        pytest.skip("the model cannot be fetched")
    assert done.returncode == 0, done.stderr
    head = "".join(page.read_text().splitlines(keepends=True)[:3])
    assert head in (ROOT / "docs/performance.md").read_text()
    assert re.search(r"\| \d+\.\d+", page.read_text())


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
