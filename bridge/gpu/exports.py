"""Exports to a GPU, and `empty` on one."""

import math

from msgspec.structs import replace

from bridge import _native
from bridge._native import ArrayPayload, DeviceRegion, ExportOptions, Progress, Region
from bridge.gpu import arena, copies, devices
from bridge.gpu.arena import Unreachable
from bridge.gpu.devices import Gpu
from bridge.gpu.source import DeviceSource
from bridge.gpu.tensor import DeviceTensor, check_dtype
from bridge.ref import Ref
from bridge.telemetry.trace import Trace
from bridge.tensors.context import Context
from bridge.tensors.payload import Payload
from bridge.wire.descriptor import Details, Layout, Strides, describe, encode


def export(
    context: Context, payload: Payload, options: ExportOptions, progress: Progress
) -> Ref | None:
    """Make the tensor a handle on the GPU that its layout names.

    None if the worker's memory there is out of reach, and the tensor is to go by the host instead.
    """
    try:
        ref = _export(context, payload, options, progress)
    except Unreachable as error:
        reason, cause = error.reason, str(error)
    else:
        if options.transient:
            # Before it is sent or named, so that a stalled GPU holds up only its producer.
            arena.await_written(context, ref.ref, context.copy_timeout_s)
        return ref
    context.fall_back_for_export(payload.layout, progress, reason, cause)
    return None


def _export(context: Context, payload: Payload, options: ExportOptions, progress: Progress) -> Ref:
    layout, timeout_s, session = payload.layout, context.transport.timeout_s, context.attached()
    gpu, trace = devices.with_uuid(layout.uuid or ""), context.trace("export", progress)
    context.policy.check_device_size(layout.size_bytes)
    here = payload if isinstance(payload, DeviceSource) and payload.gpu is gpu else None
    stream = here.stream if here else gpu.native.own_stream()
    owner: object  # of the mapping
    if here and (located := here.locate(session.attachment)):
        (block, strides), owner = located, here.owner
        layout = replace(layout, route="shared", strides=strides)
        with trace.span(layout.size_bytes, gpu, stream):
            pass  # there is nothing to copy; the marks show when the stream had written it
    else:
        context.policy.check_staging()
        runs, strides = here.runs() if here else ([], None)
        block, region = arena.borrow(context, gpu, layout.size_bytes, True, progress)
        if here:
            copies.on_device(gpu, stream, region, here.address, runs, here.owner, trace)
        else:
            strides = _upload(payload, gpu, region, trace, context.copy_timeout_s)
        layout, owner = replace(layout, route="staged", strides=strides), region
    copies.releaser.patience_s = math.inf if timeout_s is None else timeout_s
    try:
        is_shared = layout.route == "shared"
        ref: Ref = session.seal_after(
            gpu.native, stream, block, owner, describe(layout), is_shared, options, progress
        )
    finally:
        _native.release_kept()
        copies.releaser.wake()
    return ref


def _upload(
    payload: Payload, gpu: Gpu, region: DeviceRegion, trace: Trace, timeout_s: float | None
) -> Strides:
    """Waits for the copy, since the caller may change host memory as soon as the export returns."""
    if isinstance(payload, ArrayPayload) and payload.array.flags.c_contiguous:
        owner, address, strides = payload.array, payload.array.ctypes.data, None
    else:
        payload.stage([owner := Region.allocate(payload.layout.size_bytes)])
        address, strides = owner.address, payload.describe(False).layout.strides
    copies.wait(copies.upload(gpu, region, address, owner, trace), timeout_s)
    return strides


def empty(context: Context, gpu: Gpu, layout: Layout, progress: Progress) -> DeviceTensor:
    check_dtype(layout.dtype)
    context.policy.check_device_size(layout.size_bytes)
    region, cause = None, ""
    if not (reason := context.fallback_reason("dlpack")):
        try:
            _, region = arena.borrow(context, gpu, layout.size_bytes, False, progress)
        except Unreachable as error:
            reason, cause = error.reason, str(error)
    if region is None:
        context.fall_back(reason, cause)
        region = gpu.native.allocate(layout.size_bytes)
        # The allocation is ordered on our stream, and the caller may write on any.
        copies.wait(gpu.native.copy(gpu.native.own_stream(), [], region), context.copy_timeout_s)
    return DeviceTensor(
        "", replace(layout, mutable=True), encode(Details()), context, False, gpu, region
    )
