"""Imports of tensors that are on a GPU, came from one, or are wanted on one."""

import math
import time
import warnings
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from bridge import dtypes, interrupt
from bridge._native import DeviceBlock, Region
from bridge.client.connection import Connection
from bridge.client.device import arena
from bridge.client.device.arena import Unreachable
from bridge.client.device.view import DeviceView, check_dtype, upload
from bridge.client.direct import Direct
from bridge.client.view import View
from bridge.descriptor import Details, Layout
from bridge.errors import (
    BridgeError,
    DeviceError,
    FallbackWarning,
    NotReady,
    ZeroCopyUnavailable,
    never_written,
)
from bridge.gpu import copies, devices
from bridge.gpu.devices import Gpu
from bridge.policy import REASONS, REQUESTED
from bridge.trace import Trace
from bridge.wire.messages import Download, Lent


def nearest_gpu(uuid: str | None) -> tuple[Gpu | None, str]:
    """That GPU, or else the current one, or else the host, and why it is not the first."""
    try:
        return (devices.with_uuid(uuid) if uuid else devices.of_stream(0)), ""
    except DeviceError as error:
        cause = str(error)
    with suppress(DeviceError):
        return devices.of_stream(0), cause
    return None, cause


class Importer:
    """One call of `from_dlpack`. Its `device` is checked before anything is opened or taken."""

    def __init__(self, connection: Connection, ref_id: str, device: Any, trace: Trace) -> None:
        self._connection = connection
        self._ref_id = ref_id
        self._requested = device is not None
        self._gpu = devices.parse(device) if self._requested else None
        self._trace = trace
        self._cause = ""

    def attached(
        self, direct: Direct, source: Region | DeviceBlock, layout: Layout, details: Details
    ) -> tuple[View, str]:
        """The view, and the reason if it took a copy."""
        gpu, about = self._target(layout), (details, self._connection, direct.attachment)
        if isinstance(source, Region):
            if gpu is None:
                with self._trace.span(layout.size_bytes):
                    return View(self._ref_id, source, layout, *about), ""
            reason = REQUESTED if self._requested else "via_host"
            self._admit(reason, layout)
        else:
            reason = REQUESTED if self._requested else "no_device"
            if gpu and gpu.uuid == layout.uuid:
                try:
                    region = arena.map_block(direct, gpu, source)
                except Unreachable as error:
                    reason, self._cause = error.reason, str(error)
                else:
                    stream = gpu.native.own_stream() if self._trace.sink else 0
                    with self._trace.span(layout.size_bytes, gpu, stream):
                        self._await_ready(direct)
                    return DeviceView(self._ref_id, gpu, region, layout, *about), ""
            self._admit(reason, layout)
            self._await_ready(direct)
            source = self._download(direct, source.size, reason)
        layout = replace(layout, mutable=False)
        if gpu is None:
            return View(self._ref_id, source, layout, *about), reason
        return upload(View(self._ref_id, source, layout, *about), gpu, self._trace), reason

    def inline(self, view: View, layout: Layout, taken: bool) -> View:
        """Moves what the inline route has brought to the host."""
        try:
            gpu = self._target(layout)
            return upload(view, gpu, self._trace) if gpu else view
        except BridgeError as error:
            if not taken:
                raise
            # The handle is gone, and this is the only copy.
            message = f"Bridge took a tensor but has left it on the host: {error}"
            warnings.warn(message, FallbackWarning, stacklevel=5)
            return view

    def _target(self, layout: Layout) -> Gpu | None:
        if self._requested:
            if self._gpu:
                check_dtype(layout.dtype)
            return self._gpu
        if layout.uuid is None or layout.dtype not in dtypes.DLPACK_TYPES:
            return None
        gpu, self._cause = nearest_gpu(layout.uuid)
        return gpu

    def _admit(self, reason: str, layout: Layout) -> None:
        if layout.mutable and reason != REQUESTED:
            raise ZeroCopyUnavailable(
                f"writes could not be shared, because {REASONS[reason]}; pass device='cpu' for a "
                "copy",
                reason,
            )
        self._connection.move(reason, self._cause)

    def _await_ready(self, direct: Direct) -> None:
        handle, timeout_s = self._connection.ids.parse(self._ref_id), direct.transport.timeout_s
        deadline = time.monotonic() + (math.inf if timeout_s is None else timeout_s)
        wait_s = 0.0
        while (ready := direct.run(direct.attachment.await_ready, handle, wait_s)) is None:
            if (wait_s := min(deadline - time.monotonic(), copies.SLICE_S)) <= 0:
                raise NotReady.after(self._ref_id, timeout_s)
            direct.transport.check_open()
            interrupt.check()
        if not ready:
            raise never_written(self._ref_id)

    def _download(self, direct: Direct, span: int, reason: str) -> Region:
        """The worker has the GPU, so it copies the tensor into a block that it then lends us."""
        trace, transport = self._trace, direct.transport
        request = Download(self._ref_id, reason, transport.timeout_s, trace.id, bool(trace.sink))
        block = direct.attachment.claim(transport.call(request, Lent).block, span, False)
        if block is None:
            raise transport.gone("took its loan back")
        return block.as_read_only()
