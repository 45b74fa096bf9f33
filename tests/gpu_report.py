"""Runs everything that needs a real GPU, within a time limit, and writes one report.

It imports only the standard library, since with --offline the rest may not be installed yet.
"""

import argparse
import contextlib
import ctypes.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

ROOT = Path(__file__).parent.parent
TEST_TOOLS = ["filelock", "hypothesis", "pandas", "pytest", "pytest-timeout", "pytest-xdist"]
TEST_TOOLS += ["safetensors", "torch"]
NVIDIA_PROBE = "nvidia-ml-py"
PIP = ["-m", "pip", "install", "--quiet", "--no-index", "--disable-pip-version-check"]
BENCHMARK_SHARE = 0.2  # of the time limit, which the tests may not use


class Report:
    """It is rewritten after each step, so that a run that is cut off leaves what it had."""

    def __init__(self, path, limit_s):
        self.path, self.end = path, time.monotonic() + limit_s
        # JAX would take most of the GPU's memory in every process.
        self.environ = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        self.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        self.has_failed, self._rows, self._sections = False, [], []

    def step(self, name, *arguments, spare_s=0):
        """Runs Python with those arguments, and says whether it succeeded."""
        started = time.monotonic()
        output, verdict = self._run(arguments, self.end - spare_s - started)
        self.has_failed |= verdict != "passed"
        self._rows.append(f"| {name} | {verdict} | {time.monotonic() - started:.0f} |\n")
        self._sections.append(f"\n## {name}\n\n````text\n{output.strip()}\n````\n")
        head = "# Bridge on a GPU\n\n| Step | Result | Seconds |\n|---|---|---|\n"
        self.path.write_text("".join([head, *self._rows, *self._sections]), encoding="utf-8")
        print(f"{output}{name}: {verdict}", flush=True)
        return verdict == "passed"

    def _run(self, arguments, limit_s):
        with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                stdout=output,
                stderr=output,
                cwd=ROOT,
                env=self.environ,
                start_new_session=True,
            )
            try:
                verdict = "FAILED" if process.wait(limit_s) else "passed"
            except subprocess.TimeoutExpired:
                verdict = "OUT OF TIME"
                process.send_signal(signal.SIGINT)  # on which pytest reports what it has run
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(10)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            output.seek(0)
            return output.read(), verdict


def requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    probe = [NVIDIA_PROBE] if ctypes.util.find_library("nvidia-ml") else []
    own = project["build-system"]["requires"] + project["project"]["dependencies"]
    return [*own, *TEST_TOOLS, *probe]


def build(report, wheels, work):
    """Installs into `work` only what is missing, and then Bridge. The environment is unchanged."""
    plan, site = work / "plan.json", work / "site"
    find = ["--dry-run", "--break-system-packages", "--report", plan, "--find-links", wheels]
    if not report.step("Find the missing packages", *PIP, *find, *requirements()):
        return False
    urls = [own["download_info"]["url"] for own in json.loads(plan.read_bytes())["install"]]
    missing = [url2pathname(urlsplit(url).path) for url in urls]
    install = [*PIP, "--no-deps", "--no-build-isolation", "--target", site]
    if missing and not report.step("Install them", *install, "--verbose", *missing):
        return False
    search_path = [str(site), *filter(None, [report.environ.get("PYTHONPATH")])]
    report.environ["PYTHONPATH"] = os.pathsep.join(search_path)
    report.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return report.step("Build Bridge", *install, ROOT)


def check(report, options):
    report.step("Driver and frameworks", "-m", "bridge", "doctor")
    if not report.step("Find a GPU", "-m", "tests.support.find_gpu"):
        return
    pytest = ["-m", "pytest", "-q", "-m", "gpu", "--timeout", "120", "-p", "no:cacheprovider"]
    parallel = ["--numprocesses", str(min(os.cpu_count(), 8)), "--dist", "worksteal"]
    spare_s = options.limit * BENCHMARK_SHARE
    recorder = "tests/unit/gpu/test_recorder.py"
    for name, arguments in {
        "The recorder": [recorder],
        "NVIDIA's probe": ["tests/unit/monitor/test_probes.py"],
        "The GPU tests": [*parallel, "tests/unit/gpu", "--ignore", recorder],
    }.items():
        report.step(name, *pytest, "-k", options.k, *arguments, spare_s=spare_s)
    report.step("The benchmark", "-m", "benchmarks.gpu", *["--quick"] * options.quick)


def main():
    parser = argparse.ArgumentParser(prog="scripts/gpu", description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--offline", action="store_true", help="build against the packages that are installed")
    add("--wheels", type=Path, default=ROOT / "wheels", help="a folder with the missing packages")
    add("--report", type=Path, default=ROOT / "gpu-report.md", help="the file to write")
    add("--limit", type=float, default=465, help="the most seconds that all the steps may take")
    add("--quick", action="store_true", help="run the benchmark too briefly to measure anything")
    add("-k", default="", help="run only the tests that match, as in pytest")
    options = parser.parse_args()
    report = Report(options.report.resolve(), options.limit)
    with tempfile.TemporaryDirectory() as work:
        if not options.offline or build(report, options.wheels.resolve(), Path(work)):
            check(report, options)
    print(f"{'FAILED' if report.has_failed else 'Passed'}. The report is {report.path}")
    sys.exit(report.has_failed)


if __name__ == "__main__":
    main()
