"""How much memory the host and this process's cgroups allow."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class _Names(NamedTuple):
    limit: str
    usage: str
    reclaimable: tuple[str, str]  # keys of memory.stat


_V2 = _Names("memory.max", "memory.current", ("active_file", "inactive_file"))
_V1 = _Names(
    "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)


class HostMemory:
    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._groups = self._limited_groups()

    def limit(self) -> int:
        return min([self._physical, *(limit for _, _, limit in self._groups)])

    def headroom(self) -> int:
        """How much more can be touched before something is killed for it, as well as is known."""
        room = [self._physical]
        with suppress(OSError, KeyError, ValueError):
            meminfo = _table(self._root / "proc/meminfo")
            room.append((meminfo["MemAvailable:"] + meminfo.get("SwapFree:", 0)) << 10)
        for folder, names, limit in self._groups:
            with suppress(OSError, ValueError):
                stat = _table(folder / "memory.stat")
                cache = sum(stat.get(key, 0) for key in names.reclaimable)
                room.append(limit - int((folder / names.usage).read_text()) + cache)
        return max(min(room), 0)

    def _limited_groups(self) -> list[tuple[Path, _Names, int]]:
        """Our cgroup and its ancestors, where they have a limit."""
        groups = []
        with suppress(OSError):
            for line in (self._root / "proc/self/cgroup").read_text().splitlines():
                _, controllers, path = line.split(":", 2)
                if controllers and "memory" not in controllers.split(","):
                    continue
                mount, names = ("memory", _V1) if controllers else ("", _V2)
                own = Path(path.lstrip("/"))
                for group in (own, *own.parents):
                    folder = self._root / "sys/fs/cgroup" / mount / group
                    with suppress(OSError, ValueError):  # not visible from here, or "max"
                        if (limit := int((folder / names.limit).read_text())) < self._physical:
                            groups.append((folder, names, limit))
        return groups


def _table(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
