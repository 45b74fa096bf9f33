"""What an export needs from its data, whatever the kind and the route."""

from typing import Protocol

from bridge._native import Region, Strided
from bridge.descriptor import Layout, Strides
from bridge.formats.pieces import Pieces


class Payload(Protocol):
    layout: Layout  # of the packed, row-major form

    def in_place(self) -> tuple[Strided, Strides] | None:
        """The data where it lies now, if it could be shared from there."""

    def stage(self, block: Region, cold: bool) -> Strides:
        """Copy the data into the block, and return the strides that it has there."""

    def write_to(self, pieces: Pieces) -> None:
        """Write the packed form, in order."""


class Admit(Protocol):
    def __call__(self, size_bytes: int, exact: bool = True) -> None:
        """Raises if an export of this size, and one that copies, would be refused."""
