"""Copies of tensor data to, from and on a GPU. Each is marked on its stream."""

import itertools
import math
import time
from collections.abc import Callable, Sequence

from bridge import _native
from bridge._native import DeviceRegion, Fence, Region
from bridge.common.background import Background
from bridge.errors import NotReady
from bridge.gpu.devices import Gpu
from bridge.telemetry.trace import Trace
from bridge.wire.descriptor import Strides, row_major

Run = tuple[int, int, int]  # to, from, size

MAX_RUNS = 256  # each is a driver call
SLICE_S = 0.05  # how often a wait lets signal handlers run
_LOCK_FROM_BYTES = 64 << 10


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
    ends: tuple[int, int],
    owners: object,
    trace: Trace,
) -> Fence:
    to, source = ends
    runs = [(to + at, source + offset, size) for at, offset, size in runs]
    try:
        with trace.span(sum(size for _, _, size in runs), gpu, stream):
            return copy(stream, runs, owners)
    finally:
        releaser.wake()


def _locked(gpu: Gpu, region: Region) -> Region:
    if region.in_arena and region.size >= _LOCK_FROM_BYTES:
        return gpu.native.lock_pages(region) or region
    return region


# These return at once. `owner` keeps the source valid, and is held until the copy has run.


def on_device(
    gpu: Gpu,
    stream: int,
    to: DeviceRegion,
    source: int,
    runs: Sequence[Run],
    owner: object,
    trace: Trace,
) -> Fence:
    return _queue(gpu.native.copy, gpu, stream, runs, (to.address, source), (to, owner), trace)


def download(
    gpu: Gpu, stream: int, to: Region, source: int, runs: Sequence[Run], owner: object, trace: Trace
) -> Fence:
    locked = _locked(gpu, to)
    owners = (to, locked, owner)
    return _queue(gpu.native.download, gpu, stream, runs, (locked.address, source), owners, trace)


def upload(gpu: Gpu, to: DeviceRegion, source: int, owner: object, trace: Trace) -> Fence:
    """On Bridge's own stream."""
    locked = _locked(gpu, owner) if isinstance(owner, Region) else None
    stream, ends = gpu.native.own_stream(), (to.address, locked.address if locked else source)
    runs = [(0, 0, to.size)]
    return _queue(gpu.native.upload, gpu, stream, runs, ends, (to, locked, owner), trace)


def wait(fence: Fence, timeout_s: float | None) -> None:
    """Even if this raises, the copy's two sides stay valid until it has run."""
    deadline = time.monotonic() + (math.inf if timeout_s is None else timeout_s)
    while not fence.wait(SLICE_S):
        if time.monotonic() > deadline:
            raise NotReady(f"the GPU's stream did not finish the copy in {timeout_s:g} s")
    _native.release_kept()


def download_now(gpu: Gpu, source: int, owner: object, to: Region, trace: Trace) -> Region:
    """Fills the region on Bridge's own stream, and waits for that."""
    to.populate()
    wait(download(gpu, gpu.native.own_stream(), to, source, [(0, 0, to.size)], owner, trace), None)
    return to
