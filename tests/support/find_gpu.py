"""Finds the frameworks that have a GPU. As a program, it fails if the tests would all skip."""

import sys
from functools import cache

from tests.support.processes import python

_PROBES = {
    "cupy": "import cupy; cupy.cuda.Stream().synchronize()",
    "torch": "import torch; torch.zeros(1, device='cuda')",
    "jax": "import jax; jax.devices('gpu')",
}


@cache
def why_no_gpu(framework):
    result = python(_PROBES[framework])
    return result.stderr.strip().splitlines()[-1][:150] if result.returncode else None


def why_none_has_one():
    if not all(map(why_no_gpu, ("cupy", "torch"))):
        return None
    return f"no GPU was found. CuPy: {why_no_gpu('cupy')}. PyTorch: {why_no_gpu('torch')}"


if __name__ == "__main__":
    for name in _PROBES:
        print(f"{name}: {why_no_gpu(name) or 'has a GPU'}")
    sys.exit(why_none_has_one())
