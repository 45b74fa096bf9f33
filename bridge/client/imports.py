"""The general path of an import, on any route and of any kind."""

import traceback
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any

from bridge import interrupt
from bridge._native import Attachment, Region
from bridge.client import names
from bridge.client.connection import Connection
from bridge.client.direct import Direct
from bridge.client.view import OwnView, View
from bridge.descriptor import Details, Kind, Layout, decode_details, decode_layout
from bridge.errors import HandleNotFound, handle_not_found, invalid_kind
from bridge.ref import RefLike, id_of, is_id
from bridge.trace import Trace
from bridge.wire.messages import Import as ImportRequest

if TYPE_CHECKING:
    from bridge.client.device.imports import Importer

# Turns a view, Arrow data or a tree's region into what the caller wants. It runs before a take
# closes the handle, so that a failure loses nothing.
Convert = Callable[[Any, Layout, Details, Trace], Any]


class Import:
    def __init__(
        self,
        connection: Connection,
        ref: RefLike,
        kind: Kind | None,
        take: bool,
        device: Any = None,
        convert: Convert | None = None,
    ) -> None:
        self._connection = connection
        self._ref_id = self._given = id_of(ref)
        self._device = device
        self._kind = kind
        self._take = bool(take)
        self._convert = convert
        self._trace = connection.trace("import")
        self._mover = None if device is None else self._new_mover(device)

    def run(self) -> Any:
        connection, kind = self._connection, self._kind
        connection.transport.check_open()
        direct = connection.direct_for(kind) if kind else connection.direct
        try:
            while True:
                try:
                    return self._attached(direct) if direct else self._inline(kind or "dlpack")
                except HandleNotFound:
                    if self._ref_id == self._given:
                        raise
                    self._ref_id = self._given  # a name, whose version has just been replaced
        except BaseException as error:
            # Its frames would keep the block pinned for as long as the error is kept.
            traceback.clear_frames(error.__traceback__)
            self._convert = None
            raise

    def _attached(self, direct: Direct) -> Any:
        if not is_id(self._ref_id):
            self._resolve(names.current_id(self._connection, self._given))
        ref_id, trace, attachment = self._ref_id, self._trace, direct.attachment
        handle = self._connection.ids.parse(ref_id)
        if (opened := direct.run(attachment.open, handle)) is None:
            raise handle_not_found(ref_id)
        source, encoded, details = opened[0], opened[1], decode_details(opened[2])
        layout = decode_layout(encoded)
        if self._kind not in (None, layout.kind):
            raise invalid_kind(ref_id, layout.kind)
        if self._connection.policy.obstacles[layout.kind]:
            return self._inline(layout.kind)
        if self._mover or layout.uuid or not isinstance(source, Region):
            mover = self._mover or self._new_mover(None)
            result, reason = mover.attached(direct, source, layout, details)
        else:
            span, reason = trace.sink and trace.start(), ""
            result = build(self._connection, ref_id, source, layout, details, attachment)
            if span:
                trace.end(span, layout.size_bytes)
        if self._convert:
            result = self._convert(result, layout, details, trace)
        interrupt.check()
        noted = (trace.started_ns, trace.id, reason)
        if not direct.run(attachment.finish_import, handle, encoded, self._take, *noted):
            raise handle_not_found(ref_id)
        return result

    def _inline(self, kind: Kind) -> Any:
        connection, trace = self._connection, self._trace
        connection.fall_back(reason := connection.obstacle(kind))
        request = ImportRequest(self._ref_id, self._kind, wait_s=connection.transport.timeout_s)
        opened, copy, layout, details = connection.inline.fetch(request, trace, reason)
        self._resolve(ref_id := opened.ref.ref)
        result = build(connection, ref_id, copy.as_read_only(), layout, details, None)
        if self._mover or layout.uuid:
            result = (self._mover or self._new_mover(None)).inline(result, layout, False)
        if self._convert:
            result = self._convert(result, layout, details, trace)
        interrupt.check()
        if self._take:  # only now, so that nothing is lost with a reply
            connection.inline.close(ref_id, True)
        return result

    def _resolve(self, ref_id: str) -> None:
        if ref_id != self._ref_id:
            self._ref_id = ref_id
            self._mover = self._mover and self._new_mover(self._device)

    def _new_mover(self, device: Any) -> "Importer":
        from bridge.client.device.imports import Importer

        return Importer(self._connection, self._ref_id, device, self._trace)


def build(
    connection: Connection,
    ref_id: str,
    region: Region,
    layout: Layout,
    details: Details,
    attachment: Attachment | None,
) -> Any:
    """A view, Arrow data, or a tree's region. A writable region is the caller's alone."""
    if layout.kind == "dlpack":
        view_type = OwnView if region.writable else View
        return view_type(ref_id, region, layout, details, connection, attachment)
    return arrow().read(region, layout) if layout.kind == "arrow" else region


def arrow() -> Any:
    """Loaded on first use: pyarrow is slow to import."""
    return import_module("bridge.formats.arrow")
