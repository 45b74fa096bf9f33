"""Our DLPack structs and type codes, against the `dlpack.h` that PyTorch ships."""

import re
import shutil
import subprocess

import pytest

from bridge.wire.dtypes import DLPACK_TYPES
from tests.support.common import ROOT
from tests.support.standin.build import CXX
from tests.support.toolchains import dlpack_header


def complaints(native):
    includes = [f"-I{native}", f"-I{native}/bindings/c/include"]
    command = [*CXX, "-fsyntax-only", *includes, f'-DDLPACK_HEADER="{dlpack_header()}"']
    source = ROOT / "tests/unit/native/dlpack_test.cpp"
    return subprocess.run([*command, source], capture_output=True, text=True).stderr


def test_the_structs_agree():
    assert complaints(ROOT / "native") == ""


@pytest.mark.parametrize("header", ["dlpack.hpp", "c/include/bridge.h"])
def test_the_check_finds_a_mistake(header, tmp_path):
    shutil.copytree(ROOT / "native/bindings", tmp_path / "bindings")
    path = tmp_path / "bindings" / header
    path.write_text(path.read_text().replace("uint64_t flags;", "uint32_t flags;"))
    assert "Versioned.flags differs" in complaints(tmp_path)


def test_the_type_codes_agree():
    listed = re.findall(r"kDL(\w+) = (\d+)U", dlpack_header().read_text())
    codes = {name.lower(): int(code) for name, code in listed}
    for name, dl_type in DLPACK_TYPES.items():
        family = name.removesuffix("_x2") if "_" in name else name.rstrip("0123456789")
        assert dl_type.code == codes[family], name
