import re
import subprocess
import sys

from benchmarks.systems import SYSTEMS
from tests.support.common import ROOT


def test_the_benchmark_rebuilds_the_docs(tmp_path):
    (tmp_path / "docs").mkdir()
    for page in ("README.md", "docs/performance.md"):  # without their tables
        (tmp_path / page).write_text(re.sub(r"(?m)^\|.*\n", "", (ROOT / page).read_text()))
    options = ["--rounds", "1", "--seconds", "0.01", "--write", tmp_path]
    subprocess.check_output([sys.executable, "-m", "benchmarks", *options], cwd=ROOT)
    report = (tmp_path / "docs/performance.md").read_text()
    for system in SYSTEMS.keys() - {"Plasma"}:
        assert re.search(rf"^\| {system} \| [\d,]+ / [\d,]+ \|", report, re.MULTILINE)

    def rows(page):
        workloads = page[page.index("<!-- workloads -->") : page.index("<!-- profile -->")]
        return re.findall(r"^\|(?!.*Elixir).*\d.* \|$", workloads, re.MULTILINE)

    assert len(rows(report)) == len(rows((ROOT / "docs/performance.md").read_text())) > 0
    assert "| Bridge, written in place |" in (tmp_path / "README.md").read_text()
    assert "64 MiB" in (tmp_path / "docs/handoff.svg").read_text()
