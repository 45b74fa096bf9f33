"""Cuts a payload's bytes into pieces as they are written, so that no whole copy is ever made."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bridge._native import Region, Strided


class Pieces:
    """Also a file that pyarrow can write to. Copies tensor data."""

    closed = False

    def __init__(self, piece_bytes: int, send: Callable[[Region], None]) -> None:
        """`send` must be done with the piece when it returns."""
        self._buffer, self._send = Region.allocate(piece_bytes), send
        self._filled = self.written = 0

    def add(self, source: Strided) -> None:
        done, buffer = 0, self._buffer
        while size := min(source.size - done, buffer.size - self._filled):
            source.copy_to(buffer.slice(self._filled, size), done, False)
            done, self._filled = done + size, self._filled + size
            if self._filled == buffer.size:
                self.finish()
        self.written += done

    def write(self, data: Any) -> None:
        self.add(Strided.of_array(np.frombuffer(data, np.uint8)))

    def pad_to(self, offset: int) -> None:
        self.write(bytes(offset - self.written))

    def finish(self) -> None:
        if size := self._filled:
            self._filled = 0
            self._send(self._buffer.slice(0, size))
