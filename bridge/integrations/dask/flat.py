"""A value as the flat bytes of a tree, which is the form that it has between hosts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bridge._native import Progress, Region, Strided
from bridge.client.decoder import Copy, Decoder
from bridge.codecs import registry
from bridge.errors import UnsupportedType
from bridge.frameworks.known import parse_choice
from bridge.tensors.context import Context, Detached
from bridge.tensors.payload import BasePayload, Payload
from bridge.tensors.pieces import Pieces
from bridge.wire.buffers import Buffers
from bridge.wire.descriptor import Details, Layout

_LEAST_BORROWED_BYTES = 1 << 20


def encode(value: Any, context: Context, progress: Progress) -> Payload:
    """Always as a tree, so that every value crosses hosts in one way."""
    try:
        return registry.encode((value,), context, progress)
    except UnsupportedType as error:
        advice = "connect with pickle=True", "use BridgePlugin(pickle=True)"
        error.args = (str(error).replace(*advice).replace("value[0]", "value", 1),)
        raise


class Flat(BasePayload):
    """The bytes are its `parts`, one after another. An arena has them in blocks of its `sizes`."""

    is_borrowed = False

    def __init__(self, layout: Layout, sizes: Sequence[int], parts: Sequence[Any]) -> None:
        self.layout = Layout("tree", None, layout.shape, layout.size_bytes, trusted=layout.trusted)
        self._sizes = list(sizes)
        self.parts = [memoryview(part).cast("B").toreadonly() for part in parts]

    @classmethod
    def borrowing(cls, payload: Payload) -> "Flat":
        """It refers to the value's large arrays where they are, so it changes if they do."""
        pieces = _BorrowedPieces()
        payload.write_to(pieces)
        pieces.finish()
        gpu_bytes = payload.layout.size_bytes - sum(payload.sizes)  # which come first
        sizes = [gpu_bytes, *payload.sizes] if gpu_bytes else payload.sizes
        flat = cls(payload.layout, sizes, pieces.parts)
        flat.is_borrowed = True
        return flat

    @property
    def sizes(self) -> list[int]:
        return self._sizes

    def stage(self, blocks: Sequence[Region]) -> None:
        buffers = Buffers(blocks)
        offset = 0
        for part in self.parts:
            source = Strided.of_array(np.frombuffer(part, np.uint8))
            copied = 0
            for target in buffers.slices(offset, len(part)):
                source.copy_to(target, copied, target.is_cold)
                copied += target.size
            offset += len(part)
            self._on_staged(source)

    def _on_staged(self, part: Strided) -> None:
        pass

    def write_to(self, pieces: Pieces) -> None:
        for part in self.parts:
            pieces.write(part)

    def copy(self) -> "Flat":
        return Flat(self.layout, self.sizes, [self._joined()])

    def get(self, framework: Any) -> Any:
        """Copies the value. It has pickles only if the cluster's plugin has allowed them."""
        context = Detached(may_pickle=self.layout.trusted)
        decoder = Decoder.for_values(context, parse_choice(framework))
        copy = Copy("", self._joined(), self.layout, Details(), Progress())
        return decoder.read_copy(copy, False)[0]

    def _joined(self) -> Region:
        region = Region.allocate(self.layout.size_bytes)
        self.stage([region])
        return region


class Expendable(Flat):
    """Bytes that nothing else will read. It frees each part as soon as an arena has it.

    So the host never has much more than one copy, and the arena gets pages that are still warm.
    """

    is_spent = False

    def stage(self, blocks: Sequence[Region]) -> None:
        assert not self.is_spent
        self.is_spent = True
        super().stage(blocks)

    def _on_staged(self, part: Strided) -> None:
        part.discard_pages()


class _BorrowedPieces(Pieces):
    def __init__(self) -> None:
        parts: list[bytes | Strided] = []
        super().__init__(_LEAST_BORROWED_BYTES, lambda piece: parts.append(bytes(piece)))
        self.parts = parts

    def add(self, source: Strided) -> None:
        if source.is_packed and source.size >= _LEAST_BORROWED_BYTES:
            self.finish()
            self.parts.append(source)
            self.written += source.size
        else:
            super().add(source)
