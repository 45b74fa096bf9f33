"""What an export needs from its data, whatever the kind and the route."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

from msgspec.structs import replace

from bridge._native import ArrayPayload, Description, Region, TreePayload
from bridge.ref import Route
from bridge.tensors.numpy_types import Fields
from bridge.tensors.pieces import Pieces
from bridge.wire.descriptor import Layout, Strides, describe


class BasePayload(ABC):
    """Any data but a tree or a tensor on the host, whose native payloads have these members."""

    layout: Layout  # of the packed, row-major form
    fields: Fields = None
    strides: Strides = None  # that it has in its block, once it is staged
    makes_marks = False  # on the stream that copies it

    @property
    def sizes(self) -> list[int]:
        """Of its buffers."""
        return [self.layout.size_bytes]

    def in_place(self) -> Region | None:
        """Its one buffer where that lies now, if it could be shared from there."""
        return None

    @abstractmethod
    def stage(self, blocks: Sequence[Region]) -> None:
        """Copy the data into one block for each buffer."""

    @abstractmethod
    def write_to(self, pieces: Pieces) -> None:
        """Write the packed form, in order."""

    def with_shared(self, blocks: list[Region]) -> list[Region]:
        """All of its buffers: those that were staged, and any that were in the arena already."""
        return blocks

    def describe(self, is_shared: bool) -> Description:
        route: Route = "shared" if is_shared else "staged"
        return describe(replace(self.layout, route=route, strides=self.strides), self.fields)

    def finish(self, is_shared: bool) -> None:  # noqa: B027
        """Called once the data has been exported."""


Payload = ArrayPayload | TreePayload | BasePayload


class Admit(Protocol):
    def __call__(self, size_bytes: int, exact: bool = True) -> None:
        """Raises if an export of this size, and one that copies, would be refused."""
