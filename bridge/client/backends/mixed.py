"""The backend of an attached client whose settings forbid sharing some kind of data."""

from typing import Any

from bridge._native import ExportOptions, Progress, Reader
from bridge.client.backends.requests import RequestBackend
from bridge.client.backends.shared_memory import SharedMemoryBackend
from bridge.client.decoder import Decoder, NeedsRequests
from bridge.ref import RefLike
from bridge.tensors.context import Context
from bridge.tensors.payload import Payload
from bridge.wire.descriptor import Kind


class MixedBackend:
    """It passes each call to one of the other two backends."""

    def __init__(self, context: Context, requests: RequestBackend) -> None:
        self._shared, self._requests = SharedMemoryBackend(context, requests), requests
        self._fallback_reasons = context.policy.fallback_reasons
        self.close, self.discard = self._shared.close, self._shared.discard
        self.find_cached, self.erase_cached = self._shared.find_cached, self._shared.erase_cached

    def export(self, payload: Payload, options: ExportOptions, progress: Progress) -> Any:
        return self._for(payload.layout.kind).export(payload, options, progress)

    def allocate(self, reader: Reader, progress: Progress) -> Any:
        return self._for("dlpack").allocate(reader, progress)

    def load(self, ref: RefLike, take: bool, decoder: Decoder) -> Any:
        if decoder.kind:
            return self._for(decoder.kind).load(ref, take, decoder)
        try:
            return self._shared.load(ref, take, decoder)
        except NeedsRequests as refused:
            kind = refused.kind
        return self._requests.load(ref, take, decoder, kind)

    def _for(self, kind: Kind) -> SharedMemoryBackend | RequestBackend:
        return self._requests if self._fallback_reasons[kind] else self._shared
