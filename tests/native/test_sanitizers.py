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
FOLDERS = [ROOT / "native" / name for name in ("core", "gpu", "worker")]
INCLUDES = [f"-I{folder}" for folder in (*FOLDERS, ROOT / "tests/standin")]
SANITIZERS = {
    "thread": ["-fsanitize=thread", "-Wno-error"],  # GCC warns that it does not model fences
    "address": ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
}
# Mapping's constructor and destructor, which `table_test.cpp` replaces
ONE_ADDRESS = "-Wl,--wrap=_ZN6bridge7MappingC1EimmNS_6AccessE,--wrap=_ZN6bridge7MappingD1Ev"


def run(program, *arguments, **environ):
    # Older sanitizers cannot start with all of a newer kernel's address randomisation.
    steady = ["setarch", platform.machine(), "-R"]
    if subprocess.run([*steady, "true"], capture_output=True).returncode:
        steady = []
    environ["PATH"] = os.defpath
    return subprocess.run(
        [*steady, program, *arguments], capture_output=True, text=True, env=environ
    )


def assert_passes(program, **environ):
    result, source = run(program, **environ), (HERE / f"{program.name}.cpp").read_text()
    assert (result.returncode, result.stderr) == (0, "")
    assert len(result.stdout.splitlines()) == source.count("\nvoid test_")


@pytest.mark.parametrize("sanitizer", SANITIZERS)
def test_the_native_tests_pass(sanitizer, tmp_path):
    flags = ["-O1", "-g1", "-pthread", "-DBRIDGE_LAYOUT=1", *SANITIZERS[sanitizer]]

    def compiled(source):
        target = tmp_path / f"{source.parent.name}-{source.stem}.o"
        subprocess.run([*build.CXX, *flags, *INCLUDES, "-c", source, "-o", target], check=True)
        return target

    def linked(name, *more):
        parts = [compiled(HERE / f"{name}.cpp"), *objects, *more]
        subprocess.run([*build.CXX, *flags, *parts, "-ldl", "-o", tmp_path / name], check=True)
        return tmp_path / name

    with ThreadPoolExecutor(min(8, os.cpu_count())) as pool:
        objects = [*pool.map(compiled, (s for folder in FOLDERS for s in folder.glob("*.cpp")))]
    assert_passes(table_test := linked("table_test", ONE_ADDRESS))
    if sanitizer == "thread":
        assert "data race" in run(table_test, "--read-after-unpin").stderr

    if build.header_flags("cuda") is None:
        pytest.skip("the table passed; for the GPU's tests run `python -m tests.standin.vendor`")
    (log := tmp_path / "log").touch()
    gpu_test = linked("gpu_test", build.build("cuda", tmp_path, *flags))
    assert_passes(gpu_test, LD_LIBRARY_PATH=str(tmp_path), STANDIN_LOG=str(log))
    assert "VIOLATION" not in log.read_text()
