"""Builds the stand-in GPU driver that `engine.hpp` describes."""

import os
import re
import subprocess
from pathlib import Path

from tests.support.standin import vendor

HERE = Path(__file__).parent
CXX = [os.environ.get("CXX", "c++"), "-std=c++17", "-Wall", "-Wextra", "-Wconversion", "-Werror"]
LIBRARIES = {"cuda": "libcuda.so.1", "hip": "libamdhip64.so.7"}


def header_flags(platform):
    """None if that vendor's headers are absent."""
    if (folder := vendor.headers(platform)) is None:
        return None
    defines = ["-D__HIP_PLATFORM_AMD__", "-D__HIP_DISABLE_CPP_FUNCTIONS__"]
    return ["-isystem", str(folder), *(defines if platform == "hip" else ())]


def build(platform, folder, *flags):
    """Put the library in `folder`, for `LD_LIBRARY_PATH`, and give its path."""
    name = LIBRARIES[platform]
    sources = [HERE / "engine.cpp", HERE / f"{platform}.cpp"]
    options = ["-shared", "-fPIC", "-O1", "-g", "-pthread", f"-Wl,-soname,{name}", *flags]
    if platform == "hip" and vendor.cupy():
        options += _for_cupy(folder)
    subprocess.run(
        [*CXX, *options, *header_flags(platform), *sources, "-o", folder / name], check=True
    )
    return folder / name


def _for_cupy(folder):
    """CuPy links all of ROCm. The stand-in takes the other libraries' places, with stubs."""
    modules = [str(path) for path in vendor.cupy().rglob("*.so")]
    listing = subprocess.check_output(["readelf", "-dsW", *modules], text=True)
    for name in set(re.findall(r"NEEDED.*\[(lib(?:hip|roc|rccl).*)\]", listing)):
        (folder / name).symlink_to(LIBRARIES["hip"])
    calls = dict(re.findall(r" UND (_*(?:hip|roc|nccl)\w+)@*(\w[\w.]*)?", listing))
    stubs, versions = folder / "stubs.cpp", folder / "versions"
    stubs.write_text(
        "".join(f'extern "C" [[gnu::weak]] int {c}() {{ return 801; }}\n' for c in calls)
    )
    # A symbol with no version satisfies any version that its library defines.
    versions.write_text("".join(f"{version} {{}};\n" for version in {*calls.values()} - {""}))
    return [stubs, f"-Wl,--version-script={versions}"]
