"""The backend of an attached client. Only an unforeseen loan, or a name, waits for the worker."""

from contextlib import suppress

from bridge.client.backends.requests import RequestBackend
from bridge.errors import BridgeError
from bridge.ref import RefLike
from bridge.tensors.context import Context


class SharedMemoryBackend:
    """It has the methods of `RequestBackend`."""

    def __init__(self, context: Context, requests: RequestBackend) -> None:
        self._requests = requests
        self._session = session = context.attached()
        self.export, self.load = session.export, session.import_value
        self.allocate = session.allocate_array
        self.find_cached, self.erase_cached = session.find_cached, session.erase_cached

    def close(self, ref: RefLike) -> None:
        if not self._session.close_by_id(ref):
            self._requests.close(ref)

    def discard(self, handle: int) -> None:
        with suppress(BridgeError):
            self._session.close(handle)
