"""The small value that names a handle, and that travels between processes in its place."""

import os
import re
import sys
import zlib
from collections.abc import Callable, Mapping
from types import GenericAlias
from typing import Any, Literal

import msgspec

from bridge.errors import BadRequest

Route = Literal["shared", "staged", "inline"]

MAX_NAME_CHARACTERS = 255
_ID = re.compile("[0-9a-f]{32}")


class Ref(msgspec.Struct, frozen=True):
    """Names a handle and describes its data.

    It holds nothing, and `close` frees the handle. But the ref from a plain `put` frees its handle
    if it is dropped without having been packed, pickled, shown or asked for its id.
    """

    kind: str
    device: str
    dtype: str | None
    shape: tuple[int, ...]
    owner: str
    ref: str
    copy: bool
    bytes: int
    metadata: dict[str, Any]
    route: Route

    def __hash__(self) -> int:
        return hash(id_of(self))

    def to_map(self) -> dict[str, Any]:
        """The ref as plain JSON values."""
        hand_on(self)
        values: dict[str, Any] = msgspec.to_builtins(self)
        values["shape"] = list(self.shape)
        return values

    @classmethod
    def from_map(cls, values: Mapping[str, Any]) -> "Ref":
        """Reverse `to_map`. Unknown keys are ignored."""
        try:
            return msgspec.convert(values, cls)
        except msgspec.ValidationError as error:
            raise BadRequest(f"not a ref's map: {error}") from None

    def pack(self) -> "_Bytes":
        """The ref as compact bytes: a MessagePack array of its fields."""
        if type(_stored_id(self)) is not str:
            hand_on(self)
        return _encode(_astuple(self))

    @classmethod
    def unpack(cls, data: "_Bytes | bytearray | memoryview") -> "Ref":
        """Reverse `pack`."""
        try:
            return cls(*_decode_exactly(data))
        except _NOT_A_REF:
            pass
        try:
            packed = _decode(data)
        except _NOT_A_REF as error:
            raise BadRequest(f"not a packed ref: {error}") from None
        return cls(*_astuple(packed))


_Bytes = bytes  # inside `Ref`, `bytes` is the field

# The same fields by position. Decoding ignores any that a later release appends.
_Packed = msgspec.defstruct(
    "PackedRef",
    [(name, Ref.__annotations__[name]) for name in Ref.__struct_fields__],
    array_like=True,
)
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(_Packed).decode
_Fields = GenericAlias(tuple, tuple(Ref.__annotations__.values()))
_decode_exactly = msgspec.msgpack.Decoder(_Fields).decode  # quicker, for this release's own
_astuple = msgspec.structs.astuple
_NOT_A_REF = (msgspec.DecodeError, TypeError, UnicodeError, RecursionError)


class _OwnedId:
    """Stands for the id in the only ref of a handle, until anyone else could know that id."""

    __slots__ = ("_forks", "_free", "text")
    forks = 0  # of this process. A child has all of its refs too.

    def __init__(self, text: str, free: Callable[[str], None]) -> None:
        self.text = text
        self._free: Callable[[str], None] | None = free
        self._forks = _OwnedId.forks

    def __str__(self) -> str:
        self._free = None
        return self.text

    def __repr__(self) -> str:
        return repr(str(self))

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)

    def __eq__(self, other: object) -> bool:
        return other == self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._free and not is_finalizing() and self._forks == _OwnedId.forks:
            self._free(self.text)


def _count_fork() -> None:
    _OwnedId.forks += 1


def hand_on(ref: Ref) -> str:
    """Its id. From now on, dropping the ref does not free its handle."""
    if type(text := _stored_id(ref)) is not str:
        _store_id(ref, text := str(text))
    return text


def own(ref: Ref, free: Callable[[str], None]) -> None:
    """`free` is given the id if this new ref is dropped before anyone has seen that."""
    _store_id(ref, _OwnedId(_stored_id(ref), free))


ID_SLOT = vars(Ref)["ref"]  # reading it does not let go of the handle
_stored_id, _store_id = ID_SLOT.__get__, ID_SLOT.__set__
Ref.ref = property(hand_on)  # type: ignore[assignment]
os.register_at_fork(before=_count_fork)

RefLike = Ref | Mapping[str, Any] | str


def id_of(ref: RefLike) -> str:
    """The id in a `Ref` or in its map, or else the id or name that was given."""
    if isinstance(ref, Ref):
        stored: str | _OwnedId = _stored_id(ref)
        return stored.text if isinstance(stored, _OwnedId) else stored
    ref_id = ref.get("ref") if isinstance(ref, Mapping) else ref
    if not isinstance(ref_id, str):
        hint = " (Ref.unpack reads a packed one)" if isinstance(ref, bytes) else ""
        raise BadRequest(
            f"ref: expected a Ref, its map, its id or a name, got {type(ref).__name__}{hint}"
        )
    # Text that is too long or cannot be encoded names no handle, and must not fail on the wire.
    return ref_id[: MAX_NAME_CHARACTERS + 1].encode(errors="backslashreplace").decode()


def is_id(text: str) -> bool:
    return len(text) == 32 and _ID.fullmatch(text) is not None


def check_name(name: object, what: str) -> str:
    """For a handle, a channel or a group."""
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_CHARACTERS:
        found = f"{len(name)} characters" if isinstance(name, str) else type(name).__name__
        raise BadRequest(f"{what}: expected 1 to {MAX_NAME_CHARACTERS} characters, got {found}")
    if not name.isascii() and any("\ud800" <= character <= "\udfff" for character in name):
        raise BadRequest(f"{what}: must be valid Unicode, got {name!r}")
    return str.__str__(name)


def check_handle_name(name: object) -> str:
    if is_id(name := check_name(name, "name")):
        raise BadRequest(f"name: 32 hex digits would be taken for an id; add a prefix to {name!r}")
    return name


def name_hash(name: str) -> int:
    """By which the worker tells those who wait on the table that a name may have changed."""
    return zlib.crc32(name.encode())


def format_claim(channel: int, claim: int) -> str:
    return f"{channel:016x}{claim:016x}"


def parse_claim(text: str) -> tuple[int, int]:
    return int(text[:16], 16), int(text[16:], 16)


class RefIds:
    """Converts between one arena's handles and ids: 16 hex digits of arena, then 16 of handle."""

    def __init__(self, arena_id: int) -> None:
        self.arena = f"{arena_id:016x}"

    def format(self, handle: int) -> str:
        return f"{self.arena}{handle:016x}"

    def parse(self, ref_id: str) -> int:
        """The handle, or 0, which is never one, for an id that is not this arena's."""
        if len(ref_id) != 32 or not ref_id.startswith(self.arena):
            return 0
        try:
            return int.from_bytes(bytes.fromhex(ref_id[16:]))
        except ValueError:
            return 0
