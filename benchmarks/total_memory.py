"""The memory of a whole program that runs as several processes."""

import os
import re
from pathlib import Path

import psutil


def total_mib() -> float:
    """The PSS of every descendant, with the arena counted once and whole, mapped or not."""
    total_bytes = 0
    segments: dict[int, int] = {}
    for process in psutil.Process().children(recursive=True):
        rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
        total_bytes += sum(map(int, re.findall(r"Pss_(?:Anon|File): +(\d+)", rollup))) << 10
        for link in Path(f"/proc/{process.pid}/fd").iterdir():
            if link.exists() and "memfd:bridge" in os.readlink(link):
                segments[link.stat().st_ino] = link.stat().st_blocks * 512
    return (total_bytes + sum(segments.values())) / (1 << 20)
