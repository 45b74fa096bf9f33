"""Keeps the keys of built values in Dask's memory, as a client's futures would."""

import asyncio
import time
from typing import Any

from bridge.integrations.dask.on_scheduler.spreading import Spreading

_CLIENT = "bridge-built-values"
_MOST_VERSIONS = 32  # of one name, from one host


class _Version:
    def __init__(self, host_id: str, description: bytes) -> None:
        self.host_id = host_id
        self.description = description  # which only workers read
        self.used_at = time.monotonic()


class Versions:
    def __init__(self, scheduler: Any, spreading: Spreading) -> None:
        self._scheduler = scheduler
        self._spreading = spreading
        self._names: dict[str, dict[str, _Version]] = {}  # each one's versions, by key

    def descriptions(self, name: str) -> list[bytes]:
        lost = [key for key in self._names.get(name, ()) if not self._spreading.holders(key)]
        self.close(name, lost)
        return [version.description for version in self._names.get(name, {}).values()]

    def keep(
        self,
        name: str,
        key: str,
        worker: str,
        size_bytes: int,
        description: bytes,
        unused_ttl_s: float | None,
    ) -> None:
        """For a key that the worker has just stored."""
        worker = self._scheduler.coerce_address(worker)
        if worker not in self._scheduler.workers:
            return
        nbytes = {key: size_bytes}
        self._scheduler.update_data(who_has={key: [worker]}, nbytes=nbytes, client=_CLIENT)
        host_id = self._spreading.host_of(worker)
        versions = self._names.setdefault(name, {})
        versions[key] = _Version(host_id, description)
        hosts_own = [own for own, version in versions.items() if version.host_id == host_id]
        hosts_own.sort(key=lambda own: versions[own].used_at)
        self.close(name, hosts_own[:-_MOST_VERSIONS])
        if unused_ttl_s is not None:
            self._close_once_unused(name, key, unused_ttl_s)

    async def use(self, name: str, key: str, worker: str) -> None:
        if version := self._names.get(name, {}).get(key):
            version.used_at = time.monotonic()
            await self._spreading.bring(key, self._scheduler.coerce_address(worker))

    def close(self, name: str, keys: list[str] | None = None) -> None:
        """Those of its versions, or else all."""
        versions = self._names.get(name, {})
        closed = [key for key in versions if keys is None or key in keys]
        for key in closed:
            del versions[key]
        if closed:
            self._scheduler.client_releases_keys(closed, _CLIENT)
        if not versions:
            self._names.pop(name, None)

    def _close_once_unused(self, name: str, key: str, ttl_s: float) -> None:
        version = self._names.get(name, {}).get(key)
        left_s = version.used_at + ttl_s - time.monotonic() if version else 0
        if left_s > 0:
            asyncio.get_running_loop().call_later(left_s, self._close_once_unused, name, key, ttl_s)
        else:
            self.close(name, [key])
