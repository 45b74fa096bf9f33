"""Flight's calls, on a client of the worker. A descriptor or a ticket is a handle's name."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import pyarrow as pa
from pyarrow import flight

from bridge import errors
from bridge.client.client import Client
from bridge.client.lowlevel import LowLevel
from bridge.codecs.stored import Data, Stored
from bridge.codecs.table import decode_arrow
from bridge.errors import BadRequest, BridgeError, HandleNotFound, UnsupportedType
from bridge.integrations._flight import access, tables, tensors, uploads
from bridge.integrations._flight.tensors import TensorForm
from bridge.ref import Ref, check_handle_name
from bridge.wire.dtypes import NAMED

_REMOVE = "remove"
# What pyarrow turns into the nearest of gRPC's codes. Any other error of Bridge's is the caller's.
_STATUSES: dict[type[Exception], type[Exception]] = {
    HandleNotFound: KeyError,
    errors.WorkerUnavailable: flight.FlightUnavailableError,
    errors.CapacityExceeded: flight.FlightUnavailableError,
    errors.StorageError: flight.FlightInternalError,
}


@contextmanager
def _statuses() -> Iterator[None]:
    try:
        yield
    except BridgeError as error:
        kinds = (status for kind, status in _STATUSES.items() if isinstance(error, kind))
        raise next(kinds, ValueError)(str(error)) from None


def _name_in(text: bytes) -> str:
    return check_handle_name(text.decode(errors="surrogateescape"))


def _name_of(descriptor: Any) -> str:
    is_path = descriptor.descriptor_type == flight.DescriptorType.PATH
    return _name_in(b"/".join(descriptor.path) if is_path else descriptor.command)


def _refuse_trees(name: str, kind: str) -> None:
    if kind == "tree":
        raise UnsupportedType(f"{name!r} is a tree, and Flight serves only tables and tensors")


def _info(name: str, schema: Any, rows: int, size_bytes: int) -> Any:
    descriptor, endpoint = flight.FlightDescriptor.for_path(name), flight.FlightEndpoint(name, [])
    return flight.FlightInfo(schema, descriptor, [endpoint], rows, size_bytes)


def _tensor_info(name: str, form: TensorForm) -> Any:
    return _info(name, form.schema, form.rows, form.size_bytes)


def _describe(name: str, data: Data) -> Any:
    _refuse_trees(name, data.layout.kind)
    if not isinstance(data, Stored):
        return _tensor_info(name, TensorForm(data.layout.shape, data.dtype, data.fields))
    table = tables.as_table(decode_arrow(data))
    return _info(name, table.schema, table.num_rows, data.layout.size_bytes)


def _stream(name: str, data: Data) -> Any:
    _refuse_trees(name, data.layout.kind)
    if isinstance(data, Stored):
        table = tables.as_table(decode_arrow(data))
        return flight.GeneratorStream(table.schema, tables.readers(table))
    form = TensorForm(data.layout.shape, data.dtype, data.fields)
    return flight.GeneratorStream(form.schema, tensors.readers(data.numpy(), form))


class Server(flight.FlightServerBase):  # type: ignore[misc]
    def __init__(
        self, client: Client, url: str, tls: tuple[bytes, bytes] | None, token: str | None
    ) -> None:
        """It serves from the moment that it is made. `tls` has the certificate and its key."""
        self._client = client
        try:
            super().__init__(
                url,
                auth_handler=access.AcceptHandshake() if token else None,
                tls_certificates=[tls] if tls else None,
                middleware={"token": access.RequireToken(token)} if token else None,
            )
        except pa.ArrowException as error:
            raise BadRequest(f"cannot serve at {url}: {error}") from None

    def stop(self, limit_s: float) -> None:
        """Flight itself would wait for a stalled client for ever, so this may end the process."""
        (ending := threading.Thread(target=self.shutdown, daemon=True)).start()
        ending.join(limit_s)
        if ending.is_alive():
            self._client.disconnect()
            os._exit(0)

    def list_flights(self, context: Any, criteria: bytes) -> list[Any]:
        """The criteria are a prefix of the names."""
        prefix, found = criteria.decode(errors="surrogateescape"), {}
        with _statuses():
            for entry in LowLevel.live(self._client).entries():
                if (name := entry.name) and name.startswith(prefix) and entry.ref.kind != "tree":
                    with suppress(HandleNotFound, UnsupportedType):  # it has just changed
                        found[name] = self._listed(name, entry.ref, entry.spilled)
        return [found[name] for name in sorted(found)]

    def _listed(self, name: str, ref: Ref, is_spilled: bool) -> Any:
        """A listing reads nothing from the disk, so it leaves out a schema that is only there."""
        if ref.kind == "dlpack" and ref.dtype in NAMED:
            return _tensor_info(name, TensorForm(ref.shape, ref.dtype))
        if not is_spilled:
            with suppress(BadRequest):  # its own calls will say what is wrong with it
                return self._load(name, _describe)
        return _info(name, pa.schema([]), -1, ref.bytes)

    def get_flight_info(self, context: Any, descriptor: Any) -> Any:
        with _statuses():
            return self._load(_name_of(descriptor), _describe)

    def get_schema(self, context: Any, descriptor: Any) -> Any:
        return flight.SchemaResult(self.get_flight_info(context, descriptor).schema)

    def do_get(self, context: Any, ticket: Any) -> Any:
        with _statuses():
            return self._load(_name_in(ticket.ticket), _stream)

    def do_put(self, context: Any, descriptor: Any, reader: Any, writer: Any) -> None:
        with _statuses():
            uploads.store(
                LowLevel.live(self._client), _name_of(descriptor), context, reader, writer
            )

    def list_actions(self, context: Any) -> list[tuple[str, str]]:
        return [(_REMOVE, "Closes the handle whose name is the action's body.")]

    def do_action(self, context: Any, action: Any) -> list[Any]:
        with _statuses():
            if action.type != _REMOVE:
                raise BadRequest(f"action: expected {_REMOVE!r}, got {action.type[:80]!r}")
            ref = self._client.lookup(name := _name_in(action.body.to_pybytes()), timeout_s=0)
            _refuse_trees(name, ref.kind)
            self._client.close(ref)
        return []

    def _load(self, name: str, convert: Any) -> Any:
        return LowLevel.live(self._client).load(name, partial(convert, name), for_host=True)
