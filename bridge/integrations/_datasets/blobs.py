"""Bytes that are stored once for each content, and that every process maps copy-on-write."""

import weakref
from bisect import bisect_right
from contextlib import suppress
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from bridge._native import Region, Strided
from bridge.client.lowlevel import LowLevel
from bridge.errors import CapacityExceeded, HandleNotFound, InvalidKind
from bridge.integrations._pickling import client_at
from bridge.tensors.sources import Array
from bridge.wire.manifest import DATASETS_CACHE

_mapped: "weakref.WeakValueDictionary[int, Blob]" = weakref.WeakValueDictionary()  # by address


class Blob:
    """An entry of the datasets' cache, which is not evicted while any process maps it."""

    def __init__(self, endpoint: str, ref_id: str, region: Region) -> None:
        self.endpoint = endpoint
        self.ref_id = ref_id
        self.region = region
        _mapped[region.address] = self

    @classmethod
    def open(cls, endpoint: str, ref_id: str) -> "Blob":
        return cls(endpoint, ref_id, LowLevel(client_at(endpoint)).open_private(ref_id).region)

    @classmethod
    def private(cls, endpoint: str, data: bytes) -> "Blob":
        """One that is only a copy in this process, for want of room in the arena."""
        region = Region.allocate(len(data))
        memoryview(region)[:] = data
        return cls(endpoint, "", region)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        """So that each array over it keeps it known."""
        data = self.region.address, False
        return {"data": data, "shape": (self.region.size,), "typestr": "|u1", "version": 3}

    def as_array(self) -> Array:
        return np.asarray(self)

    def as_it_is_now(self) -> "Blob":
        """An open one that has this process's writes too. Copies the bytes if there are any."""
        client = LowLevel(client_at(self.endpoint))
        with suppress(HandleNotFound):  # it is of an earlier service
            if self.region.is_unwritten() and client.is_open(self.ref_id):
                return self
        return store(self.endpoint, self.as_array())


def store(endpoint: str, data: Array) -> Blob:
    """Copies the bytes into the arena, unless it has the same ones already."""
    client = client_at(endpoint)
    cache = client.cache(DATASETS_CACHE)
    key = xxh3_128_hexdigest(data.data)

    def find() -> Blob | None:
        ref_id = LowLevel.find_entry(cache, key)
        try:
            return Blob.open(endpoint, ref_id) if ref_id else None
        except (HandleNotFound, InvalidKind):
            return None

    with client.lock(f"{DATASETS_CACHE}/{key}", timeout_s=None):
        blob = find()
        if blob and Strided.of_array(data).equals(blob.region):  # any client may set an entry
            return blob
        cache[key] = data.view()
        blob = find()
    if blob and Strided.of_array(data).equals(blob.region):
        return blob
    raise CapacityExceeded("the arena is so full that the data was evicted as soon as it was put")


class MappedBlobs:
    """Those that this process has now."""

    def __init__(self) -> None:
        self._blobs = dict(_mapped.items())
        self._addresses = sorted(self._blobs)

    def __bool__(self) -> bool:
        return bool(self._blobs)

    def locate(self, address: int) -> tuple[Blob, int] | None:
        """The one that has that address, and its offset there."""
        before = bisect_right(self._addresses, address)
        if not before:
            return None
        start = self._addresses[before - 1]
        blob = self._blobs[start]
        return (blob, address - start) if address - start < blob.region.size else None
