"""The account of one import, which makes a large copy a fallback."""

import weakref
from collections.abc import Iterable
from typing import Any

from bridge._native import LEAST_WEIGHED_BYTES, next_id, now_ns
from bridge.codecs.copies.footprint import LEAST_NAMED_BYTES, CopiedPart, Footprint
from bridge.codecs.copies.parts import KEEP_ARRAYS, private_parts
from bridge.codecs.stored import Stored
from bridge.common.display import type_name
from bridge.common.policy import REBUILT
from bridge.common.sizes import short_size
from bridge.telemetry import hooks
from bridge.tensors.sources import Array
from bridge.wire import messages as m
from bridge.wire.descriptor import encode

MOST_SILENT_BYTES = 4 << 20
_MOST_TOLD_PARTS = 5


class Account:
    """Stored bytes are *spent* if the opened value does not use them in place."""

    __slots__ = ("_leaves", "_parts", "_spent_bytes", "is_inquiry")

    def __init__(self, is_inquiry: bool = False) -> None:
        """For an inquiry the value is opened only to be measured, so no setting refuses it."""
        self.is_inquiry = is_inquiry
        self._spent_bytes = 0
        self._leaves: list[tuple[weakref.ref[Array], int]] = []
        self._parts: list[CopiedPart] = []

    def spend(self, size_bytes: int) -> None:
        self._spent_bytes += size_bytes

    def add(self, part: CopiedPart) -> None:
        """For memory that a library holds, where a walk of Python's objects would miss it."""
        self._parts.append(part)

    def watch(self, leaves: Iterable[Array]) -> None:
        """Those that nothing refers to once the value is made have been copied."""
        self._leaves += [(weakref.ref(leaf), leaf.nbytes) for leaf in leaves]

    def footprint(self, stored: Stored, value: Any) -> Footprint:
        spent_bytes = self._all_spent(stored)
        parts = private_parts(value) + self._parts
        unseen_bytes = spent_bytes - sum(part.size_bytes for part in parts)
        if unseen_bytes > 0:
            name = f"what was copied to rebuild value ({type_name(type(value))})"
            parts.append(CopiedPart(name, unseen_bytes, KEEP_ARRAYS))
        copied_bytes = sum(part.size_bytes for part in parts)
        named = [part for part in parts if part.size_bytes >= LEAST_NAMED_BYTES]
        named.sort(key=lambda part: -part.size_bytes)
        return Footprint(stored.layout.size_bytes - spent_bytes, copied_bytes, tuple(named))

    def settle(self, stored: Stored, value: Any) -> None:
        """Raises or warns, as for any fallback, if too much of the value is this reader's own."""
        if not self._parts and self._all_spent(stored) < LEAST_WEIGHED_BYTES:
            return
        if not is_in_arena(stored):  # all of it is a copy, and that has been told
            return
        footprint = self.footprint(stored, value)
        overhead_bytes = sum(part.size_bytes for part in self._parts if part.is_overhead)
        if footprint.copied_bytes - overhead_bytes > MOST_SILENT_BYTES:
            _fall_back(stored, footprint, value)

    def _all_spent(self, stored: Stored) -> int:
        dropped_bytes = sum(size for leaf, size in self._leaves if leaf() is None)
        return min(self._spent_bytes + dropped_bytes, stored.layout.size_bytes)


def is_in_arena(stored: Stored) -> bool:
    return any(region.in_arena for region in stored.buffers)


def _fall_back(stored: Stored, footprint: Footprint, value: Any) -> None:
    parts = [part for part in footprint.parts if not part.is_overhead][:_MOST_TOLD_PARTS]
    if not parts:  # it has many small ones
        name = f"value ({type_name(type(value))})"
        parts = [CopiedPart(name, footprint.copied_bytes, "put fewer objects in it")]
    cause = f"{short_size(footprint.copied_bytes)} in all; " + "; ".join(map(str, parts))
    context = stored.context
    context.policy.check_fallback(REBUILT, cause)
    _report(stored, footprint, parts[0])
    context.warn_once(REBUILT, cause, subject=" ".join(part.name for part in parts))


def _report(stored: Stored, footprint: Footprint, largest: CopiedPart) -> None:
    progress = stored.progress
    report = m.Rebuilt(
        stored.ref_id,
        encode(stored.layout),
        footprint.shared_bytes,
        footprint.copied_bytes,
        largest.name,
        largest.remedy,
        (now_ns() - progress.started_ns) / 1e9,
        next_id(),  # the import has the progress's
    )
    stored.context.transport.notify(report)
    hooks.report_rebuilt(report, stored.layout, progress.started_ns)
