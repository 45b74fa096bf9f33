"""Calls a process's own functions for its own events, on the thread that caused them."""

import itertools
import logging
import os
import threading
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from bridge import _native
from bridge._native import Progress
from bridge.errors import BadRequest
from bridge.ref import Ref
from bridge.telemetry import events
from bridge.telemetry.events import Caller, Event
from bridge.wire.descriptor import Details, Layout, make_ref
from bridge.wire.messages import Direction, Rebuilt

Handler = Callable[[Event], object]

log = logging.getLogger("bridge.telemetry")
handlers: list[tuple[str, Handler]] = []

_NAMES = (events.EXPORT, events.IMPORT, events.FALLBACK, events.CLOSE)
_seq = itertools.count(1)
_thread = threading.local()


def attach(event_name: str, handler: Handler) -> None:
    """Call `handler(event)` for each event of that name that this process causes.

    It runs on the transfer's thread, before the call returns. What it raises is logged.
    """
    if event_name not in _NAMES:
        raise BadRequest(f"event_name: expected one of {', '.join(_NAMES)}, got {event_name!r}")
    if not callable(handler):
        raise BadRequest(f"handler: expected a function, got {type(handler).__name__}")
    if (event_name, handler) not in handlers:
        handlers.append((event_name, handler))
    _native.keep_event_copies(True)


def detach(event_name: str, handler: Handler) -> None:
    """Undo `attach`. A handler that is not attached is fine."""
    handlers[:] = [entry for entry in handlers if entry != (event_name, handler)]
    _native.keep_event_copies(bool(handlers))


def flush() -> None:
    """Report what this thread has just done to a table."""
    for arena, client_event in _native.take_event_copies():
        caller = Caller(0, os.getpid(), _native.process_rank())
        _call(
            events.of_client_event(
                client_event, next(_seq), f"{arena:016x}", caller, events.epoch()
            )
        )


def report_inline(ref: Ref, name: str | None, direction: Direction, progress: Progress) -> None:
    if handlers:
        more = {"route": "inline", "operation": direction, "correlation_id": progress.id}
        _report(events.FALLBACK, ref, name, progress.started_ns, reason=progress.reason, **more)


def report_rebuilt(report: Rebuilt, layout: Layout, started_ns: int) -> None:
    if handlers:
        ref = make_ref(report.ref, replace(layout, size_bytes=report.copied_bytes), Details())
        _report(events.FALLBACK, ref, layout.name, started_ns, **events.about_rebuilt(report))


def report_close(ref: Ref, name: str | None, started_ns: int, reason: str) -> None:
    _report(events.CLOSE, ref, name, started_ns, reason=reason)


def _report(event_name: str, ref: Ref, name: str | None, started_ns: int, **more: Any) -> None:
    who = {"pid": os.getpid(), "rank": _native.process_rank(), "thread": threading.get_native_id()}
    metadata = {**events.describe(ref, name), "ref": ref.ref, **who, **more}
    _call(events.just_ended(event_name, next(_seq), started_ns, ref.bytes, metadata))


def _call(event: Event) -> None:
    """A handler's own transfers are not reported to handlers, or it would never return."""
    if getattr(_thread, "in_handler", False):
        return
    _thread.in_handler = True
    event.metadata["shape"] = list(event.metadata["shape"])  # as a subscriber gets it
    try:
        for name, handler in tuple(handlers):
            if name == event.name:
                try:
                    handler(event)
                except Exception:
                    log.exception("the handler %r failed on %s", handler, name)
    finally:
        _thread.in_handler = False
