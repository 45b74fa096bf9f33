"""`Shared`, and the two forms in which it travels: as a ref within a host, and else as bytes."""

import os
from collections.abc import Sequence
from pickle import PickleBuffer
from typing import Any, SupportsIndex

import msgspec
from dask.sizeof import sizeof
from distributed.protocol.serialize import dask_deserialize, dask_serialize

from bridge.errors import BridgeError
from bridge.integrations.dask.deliveries import Delivery, Undeliverable, current_delivery
from bridge.integrations.dask.flat import Expendable, Flat
from bridge.integrations.dask.holding import Holding
from bridge.integrations.dask.member import host_for
from bridge.wire.descriptor import Layout, encode

_MOST_FRAME_BYTES = 48 << 20  # Dask would cut a larger one up, and copy it to join it again

Packed = tuple[bytes, list[memoryview]]  # an encoded header, and the frames


class _Ref(msgspec.Struct, tag="ref"):
    """For a recipient whose host has the value."""

    key: str
    host_id: str
    likely_ids: tuple[str, ...] = ()


class _Bytes(msgspec.Struct, tag="bytes"):
    """The frames are the parts of a `Flat`."""

    key: str
    host_id: str  # the recipient's, if the sender knows it
    layout: Layout
    sizes: list[int]
    is_read_once: bool  # it goes over a connection, into buffers that are the recipient's alone


_decode_header = msgspec.msgpack.Decoder(_Ref | _Bytes).decode


def new_key() -> str:
    return os.urandom(16).hex()


class Shared:
    """A value of which each host keeps one copy, for as long as any of its processes has this.

    Dask moves, spills and recomputes it as it does any other result.
    """

    def __init__(self, key: str, held: Holding | Flat) -> None:
        self._key = key
        self._held = held

    def get(self, *, framework: Any = None) -> Any:
        """The value, as `Client.get` gives it.

        In a Dask worker, it is read from the host's one copy. Anywhere else, it is copied.

        Args:
            framework: As for `Client.get`.
        """
        return self._settled().get(framework)

    def _settled(self) -> Holding | Flat:
        """First moves the bytes to the host's arena, if they are not there and now can be."""
        held = self._held
        if isinstance(held, Holding):
            if held.is_open or held.pinned is None:
                return held
            held = held.pinned
        host = host_for()
        holding = host.land(self._key, held) if host else None
        self._held = holding or held
        return self._held

    def _pack(self) -> Packed:
        delivery = current_delivery()
        if delivery is None:
            return self._as_bytes(None)
        try:
            return self._for(delivery)
        except BridgeError as error:
            raise Undeliverable(f"cannot send {self!r}: {error}") from None

    def _for(self, delivery: Delivery) -> Packed:
        held = self._settled()
        if isinstance(held, Holding) and held.host_id == delivery.host_id and held.is_open:
            return encode(_Ref(self._key, delivery.host_id, (held.ref_id,))), []
        if self._key in delivery.landed:
            return encode(_Ref(self._key, delivery.host_id)), []
        delivery.carried.add(self._key)
        return self._as_bytes(delivery)

    def _as_bytes(self, delivery: Delivery | None) -> Packed:
        held = self._held
        flat = held.flat() if isinstance(held, Holding) else held
        frames = [
            part[start : start + _MOST_FRAME_BYTES]
            for part in flat.parts
            for start in range(0, len(part), _MOST_FRAME_BYTES)
        ]
        host_id = delivery.host_id if delivery else ""
        is_read_once = delivery is not None or flat.is_borrowed  # as it is for a broadcast
        return encode(_Bytes(self._key, host_id, flat.layout, flat.sizes, is_read_once)), frames

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        header, frames = self._pack()
        as_frame = PickleBuffer if int(protocol) >= 5 else bytes
        return _unpack, (header, [*map(as_frame, frames)])

    def __dask_tokenize__(self) -> str:
        return self._key

    __bridge_identity__ = __dask_tokenize__

    def __repr__(self) -> str:
        return f"<bridge Shared {self._key}>"


def _unpack(encoded: bytes, frames: Sequence[Any]) -> Shared:
    """Dask takes an `OSError` for a failed transfer, which it tries again."""
    header = _decode_header(encoded)
    held = _follow(header) if isinstance(header, _Ref) else _land(header, frames)
    return Shared(header.key, held)


def _follow(ref: _Ref) -> Holding:
    host = host_for(ref.host_id)
    try:
        holding = host.find(ref.key, *ref.likely_ids) if host else None
    except BridgeError as error:
        raise ConnectionError(f"cannot open the shared value {ref.key}: {error}") from None
    if holding is None:
        raise ConnectionError(f"the shared value {ref.key} has left this host")
    return holding


def _land(header: _Bytes, frames: Sequence[Any]) -> Holding | Flat:
    """The bytes stay where they are, unless this process has an arena with room."""
    fields = header.layout, header.sizes, frames
    flat = Expendable(*fields) if header.is_read_once else Flat(*fields)
    host = host_for(header.host_id)
    if host and (holding := host.land(header.key, flat)):
        return holding
    if isinstance(flat, Expendable) and flat.is_spent:
        raise ConnectionError(f"the host's bridge ended as the shared value {header.key} arrived")
    return Flat(*fields)


def _size_of(shared: Shared) -> int:
    return shared._held.layout.size_bytes


def _serialize(shared: Shared) -> tuple[dict[str, bytes], list[memoryview]]:
    """The scheduler's connections have an old pickle protocol, which would copy the bytes."""
    header, frames = shared._pack()
    return {"header": header}, frames


def _deserialize(fields: dict[str, bytes], frames: Sequence[Any]) -> Shared:
    return _unpack(fields["header"], frames)


_FOR_DASK: list[tuple[Any, Any]] = [
    (sizeof, _size_of),
    (dask_serialize, _serialize),
    (dask_deserialize, _deserialize),
]
for _dispatch, _function in _FOR_DASK:
    _dispatch.register(Shared, _function)
