"""The C++ tests, on the stand-in driver, under each sanitizer."""

import os
import platform
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.standin import build
from tests.support import ROOT

HERE = Path(__file__).parent
INCLUDES = [f"-I{ROOT / folder}" for folder in ("native/core", "native/gpu", "tests/standin")]
SANITIZERS = {
    "thread": ["-fsanitize=thread", "-Wno-error"],  # GCC warns that it does not model fences
    "address": ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
}


def needs_headers(name):
    if build.header_flags(name) is None:
        pytest.skip(f"no {name} headers: run `python -m tests.standin.vendor`")


@pytest.mark.parametrize("sanitizer", SANITIZERS)
def test_the_native_tests_pass(sanitizer, tmp_path):
    needs_headers("cuda")
    flags = ["-O1", "-g1", "-pthread", *SANITIZERS[sanitizer]]

    def compiled(source):
        target = tmp_path / f"{source.parent.name}-{source.stem}.o"
        subprocess.run([*build.CXX, *flags, *INCLUDES, "-c", source, "-o", target], check=True)
        return target

    sources = [*ROOT.glob("native/core/*.cpp"), *ROOT.glob("native/gpu/*.cpp"), *HERE.glob("*.cpp")]
    with ThreadPoolExecutor(min(8, os.cpu_count())) as pool:
        library = pool.submit(build.build, "cuda", tmp_path, *flags)
        objects = [*pool.map(compiled, sources), library.result()]
    subprocess.run([*build.CXX, *flags, *objects, "-ldl", "-o", tmp_path / "tests"], check=True)

    (log := tmp_path / "log").touch()
    environ = {"LD_LIBRARY_PATH": str(tmp_path), "STANDIN_LOG": str(log), "PATH": os.defpath}
    # Older sanitizers cannot start with all of a newer kernel's address randomisation.
    steady = ["setarch", platform.machine(), "-R"]
    if subprocess.run([*steady, "true"], capture_output=True).returncode:
        steady = []
    result = subprocess.run(
        [*steady, tmp_path / "tests"], capture_output=True, text=True, env=environ
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert len(result.stdout.splitlines()) == (HERE / "gpu_test.cpp").read_text().count(
        "\nvoid test_"
    )
    assert "VIOLATION" not in log.read_text()
