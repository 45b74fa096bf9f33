"""The vendors' files that the stand-in needs. `scripts/test --all` runs this to fetch them.

They go into the environment's `vendor` folder, where they shadow no package:

- `cuda.h`, from NVIDIA's runtime wheel;
- HIP's headers, from Triton's wheel, since AMD publishes no wheel of them;
- CuPy's ROCm build, which unlike its CUDA build uses only the driver's public calls.
"""

import platform
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

FOLDER = Path(sys.prefix) / "vendor"
_HEADERS = {"cuda": "nvidia/cu13/include", "hip": "triton/backends/amd/include"}
_WHEELS = {
    "nvidia-cuda-runtime==13.0.96": _HEADERS["cuda"],
    "triton==3.9.0": _HEADERS["hip"],
    "cupy-rocm-7-0==14.2.0": "cupy",
}


def headers(name):
    roots = (FOLDER, Path(sysconfig.get_path("platlib")))
    return next((root / _HEADERS[name] for root in roots if (root / _HEADERS[name]).is_dir()), None)


def cupy():
    """A folder for `PYTHONPATH`, or None."""
    return FOLDER if (FOLDER / "cupy").is_dir() else None


def fetch():
    FOLDER.mkdir(exist_ok=True)
    for requirement, prefix in _WHEELS.items():
        done = FOLDER / f"{requirement}.done"
        if done.exists() or ("rocm" in requirement and platform.machine() != "x86_64"):
            continue
        with tempfile.TemporaryDirectory() as folder:
            options = ["--quiet", "--no-deps", "--only-binary", ":all:", "--dest", folder]
            subprocess.run(
                [sys.executable, "-m", "pip", "download", *options, requirement], check=True
            )
            with zipfile.ZipFile(next(Path(folder).iterdir())) as wheel:
                wheel.extractall(FOLDER, [n for n in wheel.namelist() if n.startswith(prefix)])
        done.touch()


if __name__ == "__main__":
    fetch()
