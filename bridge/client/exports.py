"""The general path of an export, for each kind of value."""

from collections.abc import Callable
from functools import partial
from typing import Any

from bridge._native import freeze
from bridge.client.connection import Connection
from bridge.client.imports import arrow
from bridge.client.pending import Outgoing
from bridge.client.values import Downloads
from bridge.descriptor import Labels
from bridge.errors import BadRequest
from bridge.formats import frameworks, tensors, trees
from bridge.formats.sources import OnDevice
from bridge.gpu import devices
from bridge.ref import Ref

Label = Callable[..., Labels]  # `make_labels`, lacking `fields` and `framework`


def export_value(connection: Connection, value: Any, label: Label, outgoing: Outgoing) -> Ref:
    if trees.is_tensor(value):
        label = partial(label, framework=frameworks.of_tensor(value))
        return export_tensor(connection, value, label, outgoing)
    if frameworks.is_table(value):
        table, origin = frameworks.of_table(value)
        return export_table(connection, table, label(None, framework=origin), outgoing)
    labels, trace = label(None), connection.trace("export")
    downloads = Downloads(connection, trace)
    payload = trees.TreePayload(value, partial(connection.admit_copy, "tree"), downloads)
    reason = "tree" if downloads.done else ""
    return connection.export(payload, labels, trace, outgoing, reason=reason)


def export_tensor(
    connection: Connection,
    x: Any,
    label: Label,
    outgoing: Outgoing,
    device: Any = None,
    dtype: Any = None,
    shape: Any = None,
    mutable: bool = False,
    stream: Any = None,
) -> Ref:
    trace = connection.trace("export")
    gpu = None if device is None else devices.parse(device)
    payload: Any
    try:
        admit = partial(connection.admit_copy, "dlpack")
        payload = tensors.TensorPayload(x, dtype, shape, mutable, admit)
        on_gpu = None
    except OnDevice as found:
        on_gpu = found.tensor
    if on_gpu is not None:
        from bridge.client.device.source import DeviceSource

        payload = DeviceSource(
            on_gpu, stream, dtype, shape, mutable, trace, connection.copy_timeout_s
        )
        gpu = payload.gpu if device is None else gpu
    elif stream is not None:
        raise BadRequest(f"stream: only a tensor on a GPU takes one, got {stream!r}")
    if gpu:
        from bridge.client.device.exports import export

        ref = export(connection, payload, gpu, label(payload.fields), trace, outgoing)
    else:
        ref = connection.export(payload, label(payload.fields), trace, outgoing, on_gpu is None)
    if not mutable:
        freeze(x, ref.route == "shared")  # so that refilling it fails loudly
    return ref


def export_table(connection: Connection, x: Any, labels: Labels, outgoing: Outgoing) -> Ref:
    """The labels come checked, since `x` may be a stream that can be read only once."""
    payload_type = arrow().ArrowPayload
    trace = connection.trace("export")
    payload = payload_type(x, partial(connection.admit_copy, "arrow"))
    return connection.export(payload, labels, trace, outgoing)
