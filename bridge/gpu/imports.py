"""Imports of tensors that are on a GPU, came from one, or are wanted on one."""

import warnings
from collections.abc import Sequence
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
from bridge.wire.descriptor import Details, Layout, encode
from bridge.wire.messages import Download, Lent

_NO_DETAILS = encode(Details())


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
    if leaf.layout.size_bytes:
        leaf.context.fall_back("via_host" if uuid else "to_device")
    return upload(leaf, gpu, leaf.context.trace("import", progress))


class Importer:
    """One import. A `device` names where a tensor is wanted; None is where it was.

    With `for_host`, the reader can use only host memory, so this process leaves the GPU alone.
    """

    def __init__(self, context: Context, device: Any, for_host: bool, progress: Progress) -> None:
        self._context, self._for_host, self._progress = context, for_host, progress
        self._requested = device is not None
        self._gpu = devices.parse(device) if self._requested else None
        self._trace = context.trace("import", progress)
        self._cause = ""

    def from_table(
        self, ref_id: str, source: Region | DeviceBlock, layout: Layout, details: bytes
    ) -> Tensor:
        """If it takes a copy, it leaves the reason in the progress."""
        context, gpu = self._context, self._target(layout)
        if isinstance(source, Region):
            if gpu is None:
                with self._trace.span(layout.size_bytes):
                    region = source.as_writable() if layout.mutable else source
                    return HostTensor(ref_id, layout, details, context, True, region)
            reason = REQUESTED if self._requested else "via_host"
            self._admit(reason, layout)
        else:
            reason = REQUESTED if self._requested else "to_host" if self._for_host else "no_device"
            if gpu and gpu.uuid == layout.uuid:
                try:
                    memory = arena.map_block(context, source)
                except Unreachable as error:
                    reason, self._cause = error.reason, str(error)
                else:
                    self._await_written(ref_id, layout, gpu)
                    return DeviceTensor(ref_id, layout, details, context, True, gpu, memory)
            self._admit(reason, layout)
            source = self._download(ref_id, source.size, reason)
        self._progress.reason = reason
        host = HostTensor(ref_id, replace(layout, mutable=False), details, context, True, source)
        return upload(host, gpu, self._trace) if gpu else host

    def tree_from_table(
        self, ref_id: str, buffers: Sequence[Region | DeviceBlock], layout: Layout
    ) -> tuple[list[DeviceTensor], list[Region]]:
        """A tree's buffers: those on GPUs, as tensors of bytes, and then those on the host."""
        blocks = [buffer for buffer in buffers if isinstance(buffer, DeviceBlock)]
        on_host = [buffer for buffer in buffers if isinstance(buffer, Region)]
        if not blocks:
            return [], on_host
        reason = "to_host" if layout.mutable else REQUESTED
        if not self._for_host:
            try:
                on_gpus = [self._bytes_in(block, layout.mutable) for block in blocks]
            except Unreachable as error:
                reason, self._cause = error.reason, str(error)
            else:
                self._await_written(ref_id, layout, on_gpus[0].gpu)
                return on_gpus, on_host
        self._admit(reason, layout)
        self._progress.reason = reason
        return [], [self._download(ref_id, sum(block.size for block in blocks), reason), *on_host]

    def _bytes_in(self, block: DeviceBlock, is_mutable: bool) -> DeviceTensor:
        memory = arena.map_block(self._context, block)
        layout = Layout("dlpack", "uint8", (block.size,), block.size, mutable=is_mutable)
        gpu = devices.numbered(memory.ordinal)
        return DeviceTensor("", layout, _NO_DETAILS, self._context, False, gpu, memory)

    def _await_written(self, ref_id: str, layout: Layout, gpu: Gpu) -> None:
        stream = gpu.native.own_stream() if self._trace.sink else 0
        with self._trace.span(layout.size_bytes, gpu, stream):
            arena.await_written(self._context, ref_id, self._context.transport.timeout_s)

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
        if self._for_host or layout.uuid is None or layout.dtype not in dtypes.DLPACK_TYPES:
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
        arena.await_written(self._context, ref_id, transport.timeout_s)
        request = Download(ref_id, reason, transport.timeout_s, trace.id, bool(trace.sink))
        block = self._context.attached().attachment.claim(transport.ask(request, Lent).block, span)
        if block is None:
            raise transport.gone("took its loan back")
        return block.as_read_only()
