"""An attached client's access to the worker's GPU memory."""

import time

from bridge import _native
from bridge._native import DeviceBlock, DeviceRegion
from bridge.client.direct import Direct
from bridge.client.pending import Outgoing
from bridge.errors import CapacityExceeded, DeviceError, DeviceMemoryError, ZeroCopyUnavailable
from bridge.gpu.devices import Gpu
from bridge.wire.messages import GetSegment, Lent, Loan, Segment

_RELEASE_POLL_S = 0.005
_LEAST_RELEASE_WAIT_S = 0.1


class Unreachable(Exception):
    """The worker's memory on that GPU cannot be used from here. The tensor can go by the host."""

    def __init__(self, reason: str, cause: Exception | str) -> None:
        super().__init__(str(cause))
        self.reason = reason


def borrow(
    direct: Direct, gpu: Gpu, size_bytes: int, staged: bool, outgoing: Outgoing
) -> tuple[DeviceBlock, DeviceRegion]:
    """A block to fill."""
    _check_ipc(gpu)
    _native.release_kept()
    renewal = (direct.attachment, gpu.native, size_bytes, staged)
    block = direct.run(_native.renew_on_device, *renewal) or _ask(
        direct, gpu, size_bytes, staged, outgoing
    )
    try:
        return block, map_block(direct, gpu, block)
    except BaseException:
        del block  # or the traceback would keep it
        raise


def _ask(
    direct: Direct, gpu: Gpu, size_bytes: int, staged: bool, outgoing: Outgoing
) -> DeviceBlock:
    transport = direct.transport
    deadline = time.monotonic() + max(outgoing.limit_s, _LEAST_RELEASE_WAIT_S)
    while True:
        releasing = _native.actions_pending()
        _native.release_kept()
        releasing = max(releasing, _native.actions_pending())
        request = outgoing.note(Loan("dlpack", size_bytes, staged, outgoing.wait_s(), gpu=gpu.uuid))
        try:
            lent = transport.call(request, Lent)
            break
        except ZeroCopyUnavailable as error:
            if error.reason in ("worker_no_device", "ipc"):
                raise Unreachable(error.reason, error) from None
            raise
        except CapacityExceeded as error:
            # To the worker, what we have dropped looks like ours until our streams have passed it.
            if isinstance(error, TimeoutError) or not releasing or time.monotonic() > deadline:
                raise
            time.sleep(_RELEASE_POLL_S)
    block = direct.attachment.claim_on_device(lent.block, size_bytes, staged)
    if block is None:
        raise transport.gone("took its loan back")
    return block


def map_block(direct: Direct, gpu: Gpu, block: DeviceBlock) -> DeviceRegion:
    """Only the first block of a segment takes a request and a driver call."""
    if region := _native.map_block(block):
        return region
    _check_ipc(gpu)
    segment = direct.transport.call(GetSegment(block.start >> _native.SEGMENT_BITS), Segment)
    try:
        return gpu.native.open_segment(block, segment.ipc_handle, segment.size_bytes)
    except (DeviceError, DeviceMemoryError) as error:
        raise Unreachable("ipc", error) from None


def _check_ipc(gpu: Gpu) -> None:
    if not gpu.native.supports_ipc:
        raise Unreachable("ipc", f"the driver has no IPC for {gpu.name}")
