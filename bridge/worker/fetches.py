"""Opens a handle for a client that cannot, and copies it to the host arena if it is on a GPU."""

import math
from concurrent.futures import Future
from dataclasses import dataclass

from bridge._native import DeviceBlock, Item, Region
from bridge.descriptor import Details, Layout, decode_details, decode_layout
from bridge.errors import NotReady, handle_not_found, never_written
from bridge.gpu import copies
from bridge.gpu.devices import Gpu
from bridge.trace import Trace
from bridge.worker.store import Store
from bridge.worker.waits import NotYet


@dataclass(slots=True)
class Fetch:
    """The progress of one request. Dropping it at any point lets go of all that it holds."""

    store: Store
    ref_id: str
    handle: int
    source: Region | DeviceBlock
    layout: Layout
    details: Details
    trace: Trace
    wait_s: float | None
    deadline: float
    block: int = 0  # in the host arena, once the copy has begun
    copy: Future[Region] | None = None
    item: Item | None = None  # if it is from a channel, and has yet to be claimed

    @classmethod
    def begin(
        cls, store: Store, ref_id: str, trace: Trace, wait_s: float | None, now: float
    ) -> "Fetch":
        handle = store.ids.parse(ref_id)
        if (opened := store.open(handle)) is None:
            raise handle_not_found(ref_id)
        source, layout, details = opened[0], decode_layout(opened[1]), decode_details(opened[2])
        deadline = math.inf if wait_s is None else now + wait_s
        return cls(store, ref_id, handle, source, layout, details, trace, wait_s, deadline)

    @classmethod
    def of_item(cls, store: Store, item: Item, trace: Trace) -> "Fetch":
        """A GPU has written an item by the time that it is sent."""
        (source, layout, details), ref_id = item.opened, store.ids.format(item.handle)
        about = decode_layout(layout), decode_details(details)
        return cls(store, ref_id, item.handle, source, *about, trace, 0, 0, item=item)

    def on_host(self, now: float) -> Region:
        """The handle's bytes, with the strides of its layout. Raises `NotYet` until they are in."""
        source, store = self.source, self.store
        if isinstance(source, Region):
            return source
        if self.copy is None:
            if (ready := store.is_ready(self.handle)) is None:
                raise (
                    NotReady.after(self.ref_id, self.wait_s)
                    if now >= self.deadline
                    else NotYet(self)
                )
            if not ready:
                raise never_written(self.ref_id)
            self.block, region = store.borrow(source.size, now)
            gpu, address = store.devices.locate(source.start)
            self.copy = store.devices.submit(_download, gpu, address, source, region, self.trace)
        if not self.copy.done():
            raise NotYet(self)
        return self.copy.result()


def _download(gpu: Gpu, address: int, source: DeviceBlock, to: Region, trace: Trace) -> Region:
    to.populate()
    stream, runs = gpu.native.own_stream(), [(0, 0, to.size)]
    copies.wait(copies.download(gpu, stream, to, address, runs, source, trace), None)
    return to
