"""Messages to and from MessagePack, and errors to and from their codes."""

from typing import Any, NamedTuple, TypeVar

import msgpack
import msgspec

from bridge import errors
from bridge.errors import BadRequest, BridgeError
from bridge.wire.messages import MAX_HEADER_BYTES, VERSION, AnyRequest, Failure, Request

T = TypeVar("T")

_BY_CODE = {error.code: error for error in BridgeError.__subclasses__()}


class Reply(NamedTuple):
    id: int
    result: Any
    error: Failure | None


def encode(message: object) -> bytes:
    data: bytes = msgpack.packb(msgspec.to_builtins(message))
    return data


def _unpack(data: bytes) -> Any:
    try:
        return msgpack.unpackb(data)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise BadRequest(f"not valid MessagePack: {error or type(error).__name__}") from None


def convert(values: Any, message_type: type[T]) -> T:
    try:
        return msgspec.convert(values, message_type)
    except (msgspec.ValidationError, RecursionError) as error:
        raise BadRequest(f"malformed message: {str(error)[:300]}") from None


def decode(data: bytes, message_type: type[T]) -> T:
    return convert(_unpack(data), message_type)


def decode_request(data: bytes) -> Request:
    if len(data) > MAX_HEADER_BYTES:
        raise BadRequest(f"the request has {len(data)} bytes, and the limit is {MAX_HEADER_BYTES}")
    values = _unpack(data)
    if isinstance(values, dict) and values.get("v", VERSION) != VERSION:
        raise BadRequest(f"v: this worker speaks version {VERSION} of the protocol only")
    return convert(values, AnyRequest)  # type: ignore[arg-type]


def request_id(data: bytes) -> int:
    """The id of a request that `decode_request` refused, so that its sender can match the error."""
    try:
        return decode(data, _Addressed).id
    except BadRequest:
        return 0


class _Addressed(msgspec.Struct):
    id: int = 0


def encode_result(request: int, result: msgspec.Struct) -> bytes:
    return encode({"id": request, "ok": True, "result": result})


def encode_error(request: int, error: BridgeError) -> bytes:
    return encode({"id": request, "ok": False, "error": to_failure(error)})


def decode_reply(data: bytes) -> Reply:
    values = _unpack(data)
    error = None if values["ok"] else convert(values["error"], Failure)
    return Reply(values["id"], values.get("result"), error)


def to_failure(error: BridgeError) -> Failure:
    return Failure(
        error.code,
        str(error),
        getattr(error, "reason", ""),
        getattr(error, "stored_kind", ""),
        isinstance(error, TimeoutError),
    )


def to_error(failure: Failure) -> BridgeError:
    error = _BY_CODE.get(failure.code, BridgeError)
    if error is errors.ZeroCopyUnavailable:
        return errors.ZeroCopyUnavailable(failure.message, failure.reason)
    if error is errors.InvalidKind:
        return errors.InvalidKind(failure.message, failure.stored_kind)
    if error is errors.CapacityExceeded and failure.timed_out:
        error = errors.CapacityTimeout
    return error(failure.message)
