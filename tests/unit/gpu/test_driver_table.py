"""The table of driver calls, against each vendor's own header."""

import subprocess

import pytest

from tests.support.common import ROOT
from tests.support.standin import build

TABLE = (ROOT / "native/gpu/calls.hpp").read_text()


def complaints(platform, table, folder):
    if build.header_flags(platform) is None:
        pytest.skip(f"no {platform} headers: run `scripts/test --all`")
    (folder / "calls.hpp").write_text(table)
    command = [*build.CXX, "-fsyntax-only", f"-I{folder}", *build.header_flags(platform)]
    result = subprocess.run(
        [*command, build.HERE / "check_calls.cpp"], capture_output=True, text=True
    )
    return result.stderr


@pytest.mark.parametrize("platform", ["cuda", "hip"])
def test_names_signatures_and_constants_agree(platform, tmp_path):
    assert complaints(platform, TABLE, tmp_path) == ""


@pytest.mark.parametrize(
    ("platform", "right", "wrong", "complaint"),
    [
        ("cuda", "cuMemAlloc_v2", "cuMemAlloc", "cuMemAlloc is renamed"),
        (
            "cuda",
            "hipMalloc, Address*, size_t",
            "hipMalloc, Address*, int",
            "cuMemAlloc_v2 differs",
        ),
        (
            "hip",
            "hipDeviceTotalMem, size_t*",
            "hipDeviceTotalMem, int*",
            "hipDeviceTotalMem differs",
        ),
        ("hip", "bytes[64]", "bytes[32]", "hipIpcOpenMemHandle differs"),
    ],
)
def test_the_check_finds_a_mistake(platform, right, wrong, complaint, tmp_path):
    assert complaint in complaints(platform, TABLE.replace(right, wrong), tmp_path)
