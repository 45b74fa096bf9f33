"""Exports from a GPU or to one, and `empty` on one."""

import math
from importlib import import_module
from typing import Any

from msgspec.structs import replace

from bridge import _native
from bridge._native import DeviceRegion, Region
from bridge.client.connection import Connection
from bridge.client.device import arena
from bridge.client.device.arena import Unreachable
from bridge.client.device.source import DeviceSource
from bridge.client.device.view import DeviceView, check_dtype
from bridge.client.direct import Direct
from bridge.client.pending import Outgoing
from bridge.descriptor import Details, Labels, Layout, Strides, make_ref
from bridge.formats.tensors import TensorPayload
from bridge.gpu import copies
from bridge.gpu.devices import Gpu
from bridge.ref import Ref
from bridge.trace import Trace

Source = DeviceSource | TensorPayload


def export(
    connection: Connection,
    source: Source,
    gpu: Gpu,
    labels: Labels,
    trace: Trace,
    outgoing: Outgoing,
) -> Ref:
    """Make the tensor a handle on that GPU, or failing that in the host arena."""
    check_dtype(source.layout.dtype)
    source.layout = replace(source.layout, device=gpu.name, uuid=gpu.uuid)
    reason = cause = ""
    if direct := connection.direct_for("dlpack"):
        try:
            handle, layout = _export(connection, direct, source, gpu, labels, trace, outgoing)
            return make_ref(connection.ids.format(handle), layout, labels.details)
        except Unreachable as error:
            reason, cause = error.reason, str(error)
    return connection.export(
        source, labels, trace, outgoing, isinstance(source, TensorPayload), reason, cause
    )


def _export(
    connection: Connection,
    direct: Direct,
    source: Source,
    gpu: Gpu,
    labels: Labels,
    trace: Trace,
    outgoing: Outgoing,
) -> tuple[int, Layout]:
    layout, timeout_s = source.layout, connection.transport.timeout_s
    connection.policy.check_device_size(layout.size_bytes)
    here = source if isinstance(source, DeviceSource) and source.gpu is gpu else None
    stream = here.stream if here else gpu.native.own_stream()
    owner: object  # of the mapping
    if here and (located := here.locate(direct.attachment)):
        (block, strides), owner = located, here.owner
        layout = replace(layout, route="shared", strides=strides)
        with trace.span(layout.size_bytes, gpu, stream):
            pass  # there is nothing to copy; the marks show when the stream had written it
    else:
        connection.policy.check_staging()
        runs, strides = here.runs() if here else ([], None)
        block, region = arena.borrow(direct, gpu, layout.size_bytes, True, outgoing)
        if here:
            copies.on_device(gpu, stream, region, here.address, runs, here.owner, trace)
        else:
            strides = _upload(source, gpu, region, trace, connection.copy_timeout_s)
        layout, owner = replace(layout, route="staged", strides=strides), region
    copies.releaser.patience_s = math.inf if timeout_s is None else timeout_s
    try:
        handle = direct.seal(
            gpu.native.seal_after, (stream, block, owner), layout, labels, trace, outgoing
        )
    finally:
        _native.release_kept()
        copies.releaser.wake()
    return handle, layout


def _upload(
    source: Source, gpu: Gpu, region: DeviceRegion, trace: Trace, timeout_s: float | None
) -> Strides:
    """Waits for the copy, since the caller may change host memory as soon as the export returns."""
    strides = None
    owner: Any = source.contiguous() if isinstance(source, TensorPayload) else None
    if owner is None:
        owner = Region.allocate(source.layout.size_bytes)
        strides = source.stage(owner, False)
    address = owner.address if isinstance(owner, Region) else owner.ctypes.data
    copies.wait(copies.upload(gpu, region, address, owner, trace), timeout_s)
    return strides


def empty(connection: Connection, gpu: Gpu, layout: Layout, outgoing: Outgoing) -> Any:
    """A CuPy array, or a view where there is no CuPy or it lacks the dtype."""
    check_dtype(layout.dtype)
    connection.policy.check_device_size(layout.size_bytes)
    region = None
    reason, cause = connection.obstacle("dlpack"), ""
    if direct := connection.direct_for("dlpack"):
        try:
            _, region = arena.borrow(direct, gpu, layout.size_bytes, False, outgoing)
        except Unreachable as error:
            reason, cause = error.reason, str(error)
    if region is None:
        connection.fall_back(reason, cause)
        region = gpu.native.allocate(layout.size_bytes)
        # The allocation is ordered on our stream, and the caller may write on any.
        copies.wait(gpu.native.copy(gpu.native.own_stream(), [], region), connection.copy_timeout_s)
    view = DeviceView("", gpu, region, replace(layout, mutable=True), Details(), connection, None)
    try:
        import_module("cupy")
    except ImportError:
        return view
    return view.cupy() if view.suits_cupy() else view
