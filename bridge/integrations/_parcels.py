"""Pickles for `multiprocessing`'s own pipes, in which large data is only a handle's id.

Unpickling takes the handle, and gives memory that is the receiver's own to write to. Whatever
the bridge refuses is pickled in the ordinary way.
"""

import io
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np

from bridge import api
from bridge.client.client import Client, connection_of
from bridge.client.direct import Direct
from bridge.client.imports import arrow
from bridge.descriptor import make_labels
from bridge.errors import BridgeError, FallbackWarning, UnsupportedType, WorkerUnavailable
from bridge.formats.payload import Payload
from bridge.formats.sources import Array
from bridge.formats.tensors import TensorPayload

Reducer = Callable[["Packer", Any], Any]  # gives None to leave it to the ordinary pickle

_clients: dict[str, Client] = {}


def client_at(endpoint: str | None) -> Client:
    """This process's one for that worker. It never waits for room."""
    if endpoint is None:
        with api.connect() as found:
            return client_at(found.endpoint)
    with suppress(KeyError, WorkerUnavailable):
        client = _clients[endpoint]
        if direct := direct_of(client):
            direct.run(direct.attachment.require_worker)
        return client
    client = _clients[endpoint] = api.connect(endpoint)
    if direct := direct_of(client):
        direct.waits_for_room = False
    return client


def direct_of(client: Client) -> Direct | None:
    return connection_of(client).direct_for("dlpack")


class _Copied(TensorPayload):
    """Never shared, since its sender may go on using the array."""

    def in_place(self) -> None:
        return None


class Packer:
    """Makes one pickle. Its handles end with the client whose session is `producer`, or ours."""

    def __init__(self, endpoint: str, least_bytes: int, producer: int = 0) -> None:
        self.endpoint, self.least_bytes = endpoint, least_bytes
        self.sent: list[tuple[str, int]] = []  # ids and sizes
        self._producer = producer

    def dumps(
        self, value: Any, protocol: int | None = None, more: dict[type, Reducer] | None = None
    ) -> memoryview:
        pickler: Any = ForkingPickler(buffer := io.BytesIO(), protocol)
        reducers: dict[type, Reducer] = {np.ndarray: _reduce_array, **(more or {})}
        for name in ("Table", "RecordBatch"):
            if kind := getattr(sys.modules.get("pyarrow"), name, None):
                reducers[kind] = _reduce_table
        table = pickler.dispatch_table
        for kind, reduce in reducers.items():
            table[kind] = self._or_else(reduce, table.get(kind), protocol or 4)
        try:
            pickler.dump(value)
        except BaseException:
            for ref_id, _ in self.sent:
                connection_of(client_at(self.endpoint)).discard(ref_id)
            raise
        return buffer.getbuffer()

    def _or_else(self, reduce: Reducer, usual: Any, protocol: int) -> Callable[[Any], Any]:
        return lambda x: reduce(self, x) or (usual(x) if usual else x.__reduce_ex__(protocol))

    def has_room(self, size_bytes: int) -> bool:
        return True

    def export(self, size_bytes: int, payload_of: Callable[[Any], Payload]) -> str | None:
        """`payload_of` is given an `Admit`."""
        try:
            connection = connection_of(client_at(self.endpoint))
            if not self.has_room(size_bytes):
                return None
            payload = payload_of(lambda *_, **__: None)
            if not connection.direct_for(payload.layout.kind):
                return None
            fields = getattr(payload, "fields", None)
            labels = make_labels("pickle", None, fields, None, transient=True)
            labels = labels._replace(producer=self._producer)
            ref_id = connection.export(payload, labels, connection.trace("export")).ref
        except UnsupportedType:
            return None
        except BridgeError as error:
            message = f"Bridge is pickling data because of {type(error).__name__}"
            warnings.warn(message, FallbackWarning, stacklevel=1)
            return None
        self.sent.append((ref_id, size_bytes))
        return ref_id


def _reduce_array(packer: Packer, x: Array) -> Any:
    if x.nbytes < packer.least_bytes:
        return None
    ref_id = packer.export(x.nbytes, lambda admit: _Copied(x, None, None, True, admit))
    return ref_id and (_take_array, (packer.endpoint, ref_id, x.dtype))


def _take_array(endpoint: str, ref_id: str, dtype: np.dtype[Any]) -> Array:
    return client_at(endpoint).from_dlpack(ref_id, take=True).numpy().view(dtype)


def _reduce_table(packer: Packer, x: Any) -> Any:
    if (size_bytes := x.get_total_buffer_size()) < packer.least_bytes or not x.num_rows:
        return None
    ref_id = packer.export(size_bytes, lambda admit: arrow().ArrowPayload(x, admit))
    return ref_id and (_take_table, (packer.endpoint, ref_id, type(x).__name__ == "RecordBatch"))


def _take_table(endpoint: str, ref_id: str, is_batch: bool) -> Any:
    table = client_at(endpoint).from_arrow(ref_id, take=True)
    return table.to_batches()[0] if is_batch else table
