"""What the code for one type of value is given, and what it gives back."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from bridge._native import Progress, Region, TreeDecoder, TreePayload
from bridge.codecs.copies.footprint import CopiedPart
from bridge.errors import BadRequest
from bridge.frameworks.known import Choice
from bridge.tensors.context import Context

PART, CHUNK = "part", "chunk"  # the forms of those leaves


class Annotated(NamedTuple):
    """A value as a tree stores it. Other languages see only `plain`."""

    name: str
    plain: Any
    detail: Any = None  # what else it takes to make the value again


class Part(NamedTuple):
    """An array, a tensor or Arrow data inside a value, which `framework=` does not apply to.

    The reader may write to such an array, and that changes only its own value.
    """

    value: Any


class Chunk(NamedTuple):
    """Bytes that are not copied if they are in the arena. The reader gets a read-only `Region`."""

    region: Region


class Writing(Protocol):
    context: Context
    progress: Progress
    shares: bool  # so what is in the arena already need not be copied
    mutable: bool  # so every array has to be shared

    def definition_of(self, thing: Any) -> bytes | None:
        """How a reader that allows pickles gets a class or a function that it lacks.

        It is empty for one that can be imported, and None if nothing is to be sent.
        """

    def pack(self, value: Any, may_pickle: bool = False) -> TreePayload:
        """A tree of its own, for the caller to store inside its data."""

    def allocate(self, size_bytes: int, earlier_bytes: int = 0) -> Region:
        """Uninitialised memory for a `Chunk`, in the arena if this client is attached.

        `earlier_bytes` is what the same value has taken so far, which counts towards the limit.
        """

    def count_rebuilt(self, size_bytes: int) -> None:
        """Says that readers will not use so many of the stored bytes in place."""

    def vouch(self) -> None:
        """Says that the handle has pickles, and that they were made on this machine."""

    def reading(self) -> "Reading":
        """For reading back what this has written."""


class Reading(Protocol):
    context: Context
    choice: Choice
    is_unchecked: bool  # any peer may have written the data
    is_trusted: bool

    def unpack(self, region: Region) -> Any:
        """The value of what `Writing.pack` made."""

    def tree_decoder(self) -> TreeDecoder: ...

    def inner(self, choice: Choice, is_unchecked: bool, is_trusted: bool) -> "Reading":
        """For data inside this. It is never more checked or more trusted than this is."""

    def for_records(self, is_unchecked: bool, is_trusted: bool) -> "Reading":
        """The same for items that are decoded later, and so are no part of this import's cost."""

    def convert(self, what: str, advice: str) -> None:
        """Announces a copy that `strict` refuses whatever its size."""

    def count_copy(self, stored_bytes: int, unseen: CopiedPart | None = None) -> None:
        """So many stored bytes are not used in place. `unseen` is a copy in no Python object."""


Rebuild = Callable[[Any, Any, Reading], Any]  # takes the plain value and the detail


def unshareable(what: str) -> BadRequest:
    return BadRequest(
        f"mutable: {what} cannot be shared, so no reader would see another's writes to it: "
        "put it apart, without mutable=True"
    )


def require(condition: object, fault: str) -> None:
    """For a rebuilder's checks. The tree's reader turns this into its own error."""
    if not condition:
        raise ValueError(fault)
