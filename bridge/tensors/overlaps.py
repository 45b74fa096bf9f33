"""Finds the arrays whose memory may overlap."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from bridge.wire.descriptor import extent


class Span(NamedTuple):
    start: int
    end: int
    identity: int

    @classmethod
    def of(
        cls, x: object, address: int, shape: Sequence[int], strides: Sequence[int], item_bytes: int
    ) -> "Span":
        """The strides are in bytes."""
        below, size_bytes = extent(shape, strides, item_bytes)
        return cls(address - below, address - below + size_bytes, id(x))


def overlapping(spans: Iterable[Span]) -> set[int]:
    """The identities of those that meet another."""
    found: set[int] = set()
    furthest = Span(0, 0, 0)
    for span in sorted(spans):
        if span.start < min(furthest.end, span.end):
            found.update((span.identity, furthest.identity))
        if span.end > furthest.end:
            furthest = span
    return found
