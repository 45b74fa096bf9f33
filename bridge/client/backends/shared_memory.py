"""The backend of an attached client. Only an unforeseen loan, or a name, waits for the worker."""

from contextlib import suppress
from typing import Any

from bridge._native import ExportOptions, Progress
from bridge.client.backends.requests import RequestBackend
from bridge.errors import BridgeError
from bridge.gpu import api as gpu_api
from bridge.ref import RefLike
from bridge.tensors.context import Context
from bridge.tensors.payload import Payload
from bridge.wire import messages as m


class SharedMemoryBackend:
    """It has the methods of `RequestBackend`."""

    def __init__(self, context: Context, requests: RequestBackend) -> None:
        self._context, self._requests = context, requests
        self._session = session = context.attached()
        self.allocate, self.load = session.allocate_array, session.import_value

    def export(self, payload: Payload, options: ExportOptions, progress: Progress) -> Any:
        if payload.layout.uuid and (
            ref := gpu_api.export(self._context, payload, options, progress)
        ):
            payload.finish(False)
        else:
            ref = self._session.export(payload, options, progress)
        if options.name is not None:
            assert ref is not None
            self._context.transport.ask(m.Publish(ref.ref), m.Done)
        return ref

    def close(self, ref: RefLike) -> None:
        if not self._session.close_by_id(ref):
            self._requests.close(ref)

    def discard(self, handle: int) -> None:
        with suppress(BridgeError):
            self._session.close(handle)
