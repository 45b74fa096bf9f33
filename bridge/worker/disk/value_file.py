"""The format of one persisted value: its buffers, and then a trailer that describes them."""

import os
import struct
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import msgspec

from bridge._native import block_bytes
from bridge.errors import StorageError
from bridge.worker.disk import pieces

VERSION = 1
_MAGIC = b"BRIDGEv\n"
_FOOTER = struct.Struct("<QII8s")  # the description's checksum and length, the version, the magic


class Stored(msgspec.Struct, frozen=True):
    name: str
    layout: bytes
    details: bytes
    sizes: list[int]  # of the buffers
    checksums: list[int]  # of each with its padding

    def positions(self) -> list[int]:
        """Of each buffer, and then of the trailer."""
        return [0, *accumulate(map(block_bytes, self.sizes))]


_decode = msgspec.msgpack.Decoder(Stored).decode


def trailer_of(stored: Stored) -> bytes:
    text = msgspec.msgpack.encode(stored)
    return text + _FOOTER.pack(pieces.checksum_of(text), len(text), VERSION, _MAGIC)


def parse(trailer: bytes) -> Stored | None:
    """None if it is damaged, or of another version."""
    if len(trailer) < _FOOTER.size:
        return None
    text, footer = trailer[: -_FOOTER.size], _FOOTER.unpack(trailer[-_FOOTER.size :])
    is_whole = footer == (pieces.checksum_of(text), len(text), VERSION, _MAGIC)
    return _decode(text) if is_whole else None


def read_trailer(path: Path) -> bytes:
    """Empty if it has none. Raises if a later release has written it."""
    with open(path, "rb") as file:
        if (end := file.seek(0, os.SEEK_END) - _FOOTER.size) < 0:
            return b""
        _, length, version, magic = _FOOTER.unpack(os.pread(file.fileno(), _FOOTER.size, end))
        if magic == _MAGIC and version > VERSION:
            raise StorageError(
                f"{path} has version {version} of the format, and this release reads up to "
                f"{VERSION}: upgrade Bridge, or use another data_dir"
            )
        if magic != _MAGIC or length > end:
            return b""
        return os.pread(file.fileno(), length + _FOOTER.size, end - length)


def write(path: Path, stored: Stored, buffers: Sequence[pieces.Data]) -> Stored:
    """Makes a new file and syncs it. Gives `stored` with its checksums.

    A buffer that lacks its padding gets zeros.
    """
    with open(path, "xb", buffering=0) as file:
        fd, positions = file.fileno(), stored.positions()
        checksums = [
            pieces.write_snapshot(fd, position, data, block_bytes(size))
            for position, data, size in zip(positions, buffers, stored.sizes, strict=False)
        ]
        stored = msgspec.structs.replace(stored, checksums=checksums)
        pieces.write(fd, positions[-1], memoryview(trailer_of(stored)))
        os.fsync(fd)
    return stored
