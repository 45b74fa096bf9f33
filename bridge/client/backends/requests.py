"""The backend of a client that is not attached: the worker takes each step on its behalf."""

from typing import Any

from bridge._native import ExportOptions, Progress, Reader, Region, now_ns
from bridge.client.backends.inline import InlineRoute
from bridge.client.decoder import Decoder
from bridge.common import interrupt
from bridge.errors import HandleNotFound
from bridge.ref import RefLike, id_of
from bridge.telemetry import hooks
from bridge.tensors.context import Context
from bridge.tensors.payload import Payload
from bridge.wire import messages as m
from bridge.wire.descriptor import Kind
from bridge.wire.export_options import decode_key


class RequestBackend:
    def __init__(self, context: Context, max_frame_bytes: int) -> None:
        self._context, self._transport = context, context.transport
        self.inline = InlineRoute(context, max_frame_bytes)

    def export(self, payload: Payload, options: ExportOptions, progress: Progress) -> Any:
        """Gives the ref, except perhaps for an item. The handle is left in `progress`."""
        layout = payload.layout
        reason = self._context.fallback_reason(layout.kind)
        self._context.fall_back_for_export(layout, progress, reason)
        ref = self.inline.export(payload, options, progress)
        payload.finish(False)
        return ref

    def allocate(self, reader: Reader, progress: Progress) -> Any:
        """An uninitialised array."""
        self._context.policy.check_size(reader.size_bytes)
        self._context.fall_back(self._context.fallback_reason("dlpack"))
        return reader.array_over(Region.allocate(reader.size_bytes))

    def load(self, ref: RefLike, take: bool, decoder: Decoder, kind: Kind = "dlpack") -> Any:
        """Import a handle. Its `kind`, where that is known, decides the reason for the copy."""
        given, context = id_of(ref), self._context
        context.fall_back(reason := context.fallback_reason(decoder.kind or kind))
        while True:
            request = m.Import(given, decoder.kind, wait_s=self._transport.timeout_s)
            _, copy = self.inline.fetch(request, reason)
            value = decoder.read_copy(copy, False)
            interrupt.check()
            try:
                if take:  # only now, so that nothing is lost with a reply
                    self._close(copy.ref_id, True)
                return value
            except HandleNotFound:
                if copy.ref_id == given:  # or else a name's version has just been replaced
                    raise

    def close(self, ref: RefLike) -> None:
        self._close(id_of(ref), False)

    def find_cached(self, cache: int, key: bytes, is_use: bool) -> str | None:
        """The id of a cache's entry."""
        return self._transport.ask(m.FindKey(cache, decode_key(key), is_use), m.FoundKey).ref

    def erase_cached(self, cache: int, key: bytes) -> bool:
        return self._transport.ask(m.EraseKey(cache, decode_key(key)), m.Erased).existed

    def discard(self, handle: int) -> None:
        """Close a handle on the way out of a call that has failed."""
        self._transport.notify(m.Close(self._context.ids.format(handle)))

    def _close(self, id_or_name: str, take: bool) -> None:
        started_ns, request = now_ns(), m.Close(id_or_name, take, bool(hooks.handlers))
        if (closed := self._transport.ask(request, m.Closed)).ref:
            hooks.report_close(closed.ref, closed.name, started_ns, "taken" if take else "closed")
