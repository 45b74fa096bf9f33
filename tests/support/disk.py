"""Values that fill an arena, and the files that they end up in."""

import os
import subprocess
from contextlib import contextmanager, suppress

import numpy as np
import pytest

from tests.support.common import MiB


def noise(seed, size_bytes=MiB):
    return np.frombuffer(np.random.default_rng(seed).bytes(size_bytes), np.uint8)


def is_noise(array, seed):
    return np.array_equal(array, noise(seed, array.nbytes))


def bytes_on_disk(folder):
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):  # the worker has just deleted it
            total += path.stat().st_blocks * 512 if path.is_file() else 0
    return total


def flip_byte(path, position):
    with open(path, "r+b") as file:
        old = os.pread(file.fileno(), 1, position)
        os.pwrite(file.fileno(), bytes([old[0] ^ 1]), position)


@contextmanager
def small_disk(folder, size):
    """A real file system of that size."""
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("this user may not mount a file system")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
