"""Copies of tensor data to, from and on a GPU. Each is marked on its stream."""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from bridge import _native
from bridge._native import DeviceRegion, Fence, Region
from bridge.common.background import Background
from bridge.errors import NotReady
from bridge.gpu.devices import Gpu
from bridge.telemetry.trace import Trace
from bridge.wire.descriptor import Strides, row_major

Run = tuple[int, int, int]  # to, from, size
Source = tuple[Gpu, int, int]  # with an address and a size

ZEROS = 0
MAX_RUNS = 256  # each is a driver call
SLICE_S = 0.05  # how often a wait lets signal handlers run
_LOCK_FROM_BYTES = 64 << 10
_PIECE_BYTES = 16 << 20


def _release() -> bool:
    busy = bool(_native.actions_pending())
    _native.release_kept()
    return busy


# Lets go of sources once their copies are done, and delays exit while an export is pending.
releaser = Background("bridge-streams", _release, lambda: bool(_native.seals_pending()))


def plan(
    shape: Sequence[int], strides: Sequence[int], item_bytes: int
) -> tuple[list[Run], Strides] | None:
    """The runs that pack a tensor, by offset from its first element, and its strides once packed.

    As on the host, its axis order is kept. None if that takes more than `MAX_RUNS`.
    """
    if 0 in shape:
        return [], None
    axes = [axis for axis, extent in enumerate(shape) if extent > 1]
    order = (
        axes if 0 in (strides[a] for a in axes) else sorted(axes, key=lambda a: -abs(strides[a]))
    )
    outer, size = list(order), item_bytes
    while outer and strides[outer[-1]] == size:
        size *= shape[outer.pop()]
    if math.prod(shape[axis] for axis in outer) > MAX_RUNS:
        return None
    steps = ([i * strides[axis] for i in range(shape[axis])] for axis in outer)
    runs = [(n * size, sum(parts), size) for n, parts in enumerate(itertools.product(*steps))]
    if order == axes:
        return runs, None
    packed = dict(zip(order, row_major([shape[axis] for axis in order], item_bytes), strict=True))
    return runs, tuple(packed.get(axis, item_bytes) for axis in range(len(shape)))


def _queue(
    copy: Callable[[int, Sequence[Run], object], Fence],
    gpu: Gpu,
    stream: int,
    runs: Sequence[Run],
    owners: object,
    trace: Trace,
) -> Fence:
    try:
        with trace.span(sum(size for _, _, size in runs), gpu, stream):
            return copy(stream, runs, owners)
    finally:
        releaser.wake()


def moved(runs: Sequence[Run], to: int, source: int) -> list[Run]:
    return [(to + at, source + offset, size) for at, offset, size in runs]


def locked(gpu: Gpu, region: Region) -> Region | None:
    return gpu.native.lock_pages(region) if region.size >= _LOCK_FROM_BYTES else None


# `owner` keeps the memory valid, and is held until the copy has run, even if the wait for it ends.


def on_device(gpu: Gpu, stream: int, runs: Sequence[Run], owner: object, trace: Trace) -> Fence:
    """Returns at once. The runs have addresses, and one from `ZEROS` fills its target with them."""
    return _queue(gpu.native.copy, gpu, stream, runs, owner, trace)


def download(
    gpu: Gpu,
    stream: int,
    to: Region,
    runs: Sequence[Run],
    owner: object,
    trace: Trace,
    timeout_s: float | None,
) -> None:
    """The runs go from addresses on the GPU to offsets in the region."""
    if (target := locked(gpu, to)) is None:
        # The driver would itself wait for the stream, and nothing could interrupt that.
        if stream != (own := gpu.native.own_stream()):
            wait_for_stream(gpu, stream, timeout_s)
        target, stream = to, own
    runs, owners = moved(runs, target.address, 0), (to, target, owner)
    wait(_queue(gpu.native.download, gpu, stream, runs, owners, trace), timeout_s)


def upload(
    gpu: Gpu, to: DeviceRegion, source: int, owner: object, trace: Trace, timeout_s: float | None
) -> None:
    """On Bridge's own stream. If the owner is a region, the source is its start."""
    pages = locked(gpu, owner.slice(0, to.size)) if isinstance(owner, Region) else None
    runs, stream = (
        [(to.address, pages.address if pages else source, to.size)],
        gpu.native.own_stream(),
    )
    wait(_queue(gpu.native.upload, gpu, stream, runs, (to, pages, owner), trace), timeout_s)


def wait(fence: Fence, timeout_s: float | None) -> None:
    deadline = time.monotonic() + (math.inf if timeout_s is None else timeout_s)
    while not fence.wait(SLICE_S):
        if time.monotonic() > deadline:
            raise NotReady(f"the GPU's stream did not finish the copy in {timeout_s:g} s")
    _native.release_kept()


def wait_for_stream(gpu: Gpu, stream: int, timeout_s: float | None) -> None:
    wait(gpu.native.copy(stream, [], ()), timeout_s)


def download_now(sources: Sequence[Source], owner: object, to: Region, trace: Trace) -> Region:
    """Fills the region with these, one after another, on Bridge's own streams."""
    to.populate()
    runs, offset = defaultdict[Gpu, list[Run]](list), 0
    for gpu, address, size_bytes in sources:
        runs[gpu].append((offset, address, size_bytes))
        offset += size_bytes
    for gpu, own in runs.items():
        download(gpu, gpu.native.own_stream(), to, own, owner, trace, None)
    return to


def download_in_pieces(source: Source, owner: object) -> Iterator[memoryview]:
    """Each is valid until the next."""
    gpu, address, size_bytes = source
    buffer = Region.allocate(min(size_bytes, _PIECE_BYTES))
    for start in range(0, size_bytes, _PIECE_BYTES):
        piece = buffer.slice(0, min(size_bytes - start, _PIECE_BYTES))
        part = gpu, address + start, piece.size
        yield memoryview(download_now([part], owner, piece, Trace("import", None)))
