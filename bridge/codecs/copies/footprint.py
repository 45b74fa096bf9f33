"""How much of a value its readers share, and how much each has a copy of."""

from dataclasses import dataclass

from bridge.common.display import printable
from bridge.common.sizes import short_size

LEAST_NAMED_BYTES = 256 << 10  # of a part that is worth telling of


@dataclass(frozen=True)
class CopiedPart:
    """A part of a value that each reader has a copy of."""

    name: str
    size_bytes: int
    remedy: str
    is_overhead: bool = False  # it is the small price of sharing something far larger

    def __str__(self) -> str:
        return printable(f"{self.name} takes {short_size(self.size_bytes)}: {self.remedy}")


@dataclass(frozen=True)
class Footprint:
    """What `Client.footprint` gives. Its `str` is the whole account, with a line for each part.

    Attributes:
        shared_bytes: The stored bytes that a reader uses in place.
        copied_bytes: An estimate of the private memory that the value takes in each reader.
        parts: The large parts of that, from the largest. Each has `name`, `size_bytes`, `remedy`.
    """

    shared_bytes: int
    copied_bytes: int
    parts: tuple[CopiedPart, ...] = ()

    def __str__(self) -> str:
        shared = short_size(self.shared_bytes)
        copied = short_size(self.copied_bytes)
        lines = [f"{shared} shared, {copied} copied into each reader"]
        lines += [f"- {part}" for part in self.parts]
        return "\n".join(lines)
