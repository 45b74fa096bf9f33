"""Imports of tensors that are on a GPU, came from one, or are wanted on one."""

import warnings
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from bridge._native import DeviceBlock, Progress, Region
from bridge.common.policy import REASONS, REQUESTED
from bridge.errors import (
    BridgeError,
    DeviceError,
    FallbackWarning,
    ZeroCopyUnavailable,
)
from bridge.gpu import arena, devices
from bridge.gpu.arena import Unreachable
from bridge.gpu.devices import Gpu
from bridge.gpu.tensor import DeviceTensor, check_dtype, upload
from bridge.tensors.context import Context
from bridge.tensors.host import HostTensor
from bridge.tensors.tensor import Tensor
from bridge.wire import dtypes
from bridge.wire.descriptor import Layout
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


def upload_leaf(leaf: HostTensor, uuid: str | None, progress: Progress) -> DeviceTensor | None:
    """Copies a tree's tensor to the GPU that it was on, or the nearest. None if there is no GPU."""
    if (gpu := nearest_gpu(uuid)[0]) is None:
        return None
    leaf.context.fall_back("via_host" if uuid else "to_device")
    return upload(leaf, gpu, leaf.context.trace("import", progress))


class Importer:
    """One import of a tensor. A `device` names where it is wanted; None is where it was."""

    def __init__(self, context: Context, device: Any, progress: Progress) -> None:
        self._context, self._progress = context, progress
        self._requested = device is not None
        self._gpu = devices.parse(device) if self._requested else None
        self._trace = context.trace("import", progress)
        self._cause = ""

    def from_table(
        self, ref_id: str, source: Region | DeviceBlock, layout: Layout, details: bytes
    ) -> Tensor:
        """If it takes a copy, it leaves the reason in the progress."""
        context, gpu = self._context, self._target(layout)
        timeout_s = context.transport.timeout_s
        if isinstance(source, Region):
            if gpu is None:
                with self._trace.span(layout.size_bytes):
                    region = source.as_writable() if layout.mutable else source
                    return HostTensor(ref_id, layout, details, context, True, region)
            reason = REQUESTED if self._requested else "via_host"
            self._admit(reason, layout)
        else:
            reason = REQUESTED if self._requested else "no_device"
            if gpu and gpu.uuid == layout.uuid:
                try:
                    memory = arena.map_block(context, gpu, source)
                except Unreachable as error:
                    reason, self._cause = error.reason, str(error)
                else:
                    stream = gpu.native.own_stream() if self._trace.sink else 0
                    with self._trace.span(layout.size_bytes, gpu, stream):
                        arena.await_written(context, ref_id, timeout_s)
                    return DeviceTensor(ref_id, layout, details, context, True, gpu, memory)
            self._admit(reason, layout)
            arena.await_written(context, ref_id, timeout_s)
            source = self._download(ref_id, source.size, reason)
        self._progress.reason = reason
        host = HostTensor(ref_id, replace(layout, mutable=False), details, context, True, source)
        return upload(host, gpu, self._trace) if gpu else host

    def from_copy(self, host: HostTensor, is_taken: bool) -> Tensor:
        """Moves what the inline route has brought to the host."""
        try:
            gpu = self._target(host.layout)
            return upload(host, gpu, self._trace) if gpu else host
        except BridgeError as error:
            if not is_taken:
                raise
            # The handle is gone, and this is the only copy.
            message = f"Bridge took a tensor but has left it on the host: {error}"
            warnings.warn(message, FallbackWarning, stacklevel=5)
            return host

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
        self._context.allow_move(reason, self._cause)

    def _download(self, ref_id: str, span: int, reason: str) -> Region:
        """The worker has the GPU, so it copies the tensor into a block that it then lends us."""
        trace, transport = self._trace, self._context.transport
        request = Download(ref_id, reason, transport.timeout_s, trace.id, bool(trace.sink))
        block = self._context.attached().attachment.claim(transport.ask(request, Lent).block, span)
        if block is None:
            raise transport.gone("took its loan back")
        return block.as_read_only()
