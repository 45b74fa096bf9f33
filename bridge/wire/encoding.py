"""Messages to and from MessagePack, and errors to and from their codes.

Requests and replies go through msgspec's own MessagePack reader, which validates as it parses:
unpacking first and validating afterwards takes fifty times as long for a request.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import msgspec

from bridge import errors
from bridge.errors import BadRequest, BridgeError
from bridge.wire.limits import MAX_HEADER_BYTES, VERSION
from bridge.wire.messages import Failure, Reply, Request
from bridge.wire.operations import BY_NAME, AnyRequest

T = TypeVar("T")

_BY_CODE = {error.code: error for error in BridgeError.__subclasses__()}

encode = msgspec.msgpack.Encoder().encode


class _Envelope(msgspec.Struct):
    """What can still be read of a request that was refused."""

    id: int = 0
    v: Any = VERSION
    op: Any = None


def _make_decoder(message_type: Any) -> Callable[[Any], Any]:
    return msgspec.msgpack.Decoder(message_type).decode


_decoder: Callable[[Any], Callable[[Any], Any]] = cache(_make_decoder)
_decode_request = _decoder(AnyRequest)
_MALFORMED = (msgspec.DecodeError, RecursionError, ValueError, TypeError, MemoryError)


def decode(data: bytes | msgspec.Raw, message_type: type[T]) -> T:
    try:
        message: T = _decoder(message_type)(data)
    except _MALFORMED as error:
        raise _malformed(error) from None
    return message


def decode_request(data: bytes) -> Request:
    if len(data) > MAX_HEADER_BYTES:
        raise BadRequest(f"the request has {len(data)} bytes, and the limit is {MAX_HEADER_BYTES}")
    try:
        request: Request = _decode_request(data)
        if request.v == VERSION:
            return request
    except _MALFORMED as error:
        if (envelope := _envelope(data)).v == VERSION:
            if isinstance(envelope.op, str) and envelope.op not in BY_NAME:
                raise BadRequest(f"op: unknown operation {envelope.op[:80]!r}") from None
            raise _malformed(error) from None
    raise BadRequest(f"v: this worker speaks version {VERSION} of the protocol only")


def request_id(data: bytes) -> int:
    """The id of a request that was refused, so that its sender can match the error."""
    return _envelope(data).id


def _envelope(data: bytes) -> _Envelope:
    try:
        return decode(data, _Envelope)
    except BadRequest:
        return _Envelope()


def _malformed(error: Exception) -> BadRequest:
    return BadRequest(f"malformed message: {str(error)[:300] or type(error).__name__}")


def encode_result(request: int, result: msgspec.Struct) -> bytes:
    return encode({"id": request, "ok": True, "result": result})


def encode_error(request: int, error: BridgeError) -> bytes:
    return encode(Reply(request, False, error=to_failure(error)))


def to_failure(error: BridgeError) -> Failure:
    reason = getattr(error, "reason", "")
    lost = reason == "lapsed"  # every client knows `left`, and opens the channel again
    return Failure(
        error.code,
        str(error),
        "left" if lost else reason,
        getattr(error, "stored_kind", ""),
        isinstance(error, TimeoutError),
        lost,
    )


def to_error(failure: Failure) -> BridgeError:
    error = _BY_CODE.get(failure.code, BridgeError)
    if error is errors.ZeroCopyUnavailable:
        unavailable = errors.NotReady if failure.timed_out else errors.ZeroCopyUnavailable
        return unavailable(failure.message, failure.reason)
    if error is errors.ChannelClosed or error is errors.RequestFailed:
        return error(failure.message, "lapsed" if failure.lost else failure.reason)
    if error is errors.InvalidKind:
        return errors.InvalidKind(failure.message, failure.stored_kind)
    if error is errors.CapacityExceeded and failure.timed_out:
        error = errors.CapacityTimeout
    return error(failure.message)
