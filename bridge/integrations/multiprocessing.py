"""Has `multiprocessing`'s queues and pools pass large arrays and tables through the bridge."""

import multiprocessing
import multiprocessing.connection
import multiprocessing.queues
from contextlib import suppress
from dataclasses import astuple, dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

from bridge.client.client import connection_of
from bridge.errors import BadRequest, ZeroCopyUnavailable
from bridge.integrations._parcels import Packer, client_at, direct_of
from bridge.policy import explain
from bridge.sizes import parse_size

__all__ = ["disable", "enable"]

# A full pipe holds a sender back, but ids never fill it. Past this much, data is pickled again.
_MOST_UNREAD_BYTES = 1 << 30

# The standard library has no hook that leaves connections to other machines alone.
_queues: Any = multiprocessing.queues
_Connection: Any = multiprocessing.connection.Connection
_usual_send = _Connection.send

_unread: dict[str, int] = {}  # the sizes of what this process has sent, by id


@dataclass(frozen=True)
class _Setting:
    """It stands in for the queues' pickler."""

    endpoint: str
    least_bytes: int
    session: int  # of the process that called `enable`

    def __reduce__(self) -> Any:
        """So that a spawned child, which is sent its parent's configuration, takes part."""
        return _install, astuple(self)

    def dumps(self, value: Any, protocol: int | None = None) -> memoryview:
        packer = _Bounded(self.endpoint, self.least_bytes, self.session)
        pickled = packer.dumps(value, protocol)
        _unread.update(packer.sent)
        return pickled

    loads = staticmethod(ForkingPickler.loads)


class _Bounded(Packer):
    def has_room(self, size_bytes: int) -> bool:
        def fits() -> bool:
            unread_bytes = sum(list(_unread.values()))  # another queue's thread may change it
            return not unread_bytes or unread_bytes + size_bytes <= _MOST_UNREAD_BYTES

        connection = connection_of(client_at(self.endpoint))
        if connection.direct and not fits():
            for ref_id in list(_unread):
                if not connection.direct.attachment.await_ready(connection.ids.parse(ref_id), 0):
                    _unread.pop(ref_id, None)
        return fits()


def enable(endpoint: str | None = None, *, least_bytes: int | str = "256KiB") -> None:
    """From now on, in this process and the children that it starts.

    NumPy arrays and Arrow tables of `least_bytes` or more go through the worker that
    `bridge.connect(endpoint)` finds. What nobody has received is freed when this process ends.
    """
    try:
        least = parse_size(least_bytes)
    except ValueError as error:
        raise BadRequest(f"least_bytes: expected {error}, got {least_bytes!r}") from None
    client = client_at(endpoint)
    if (direct := direct_of(client)) is None:
        reason = connection_of(client).obstacle("dlpack")
        raise ZeroCopyUnavailable(f"this needs shared memory, but {explain(reason)}", reason)
    _configuration()["bridge"] = _install(client.endpoint, least, direct.attachment.session)


def disable() -> None:
    """Pickle everything again. What is on its way still arrives."""
    _configuration().pop("bridge", None)
    _queues._ForkingPickler = ForkingPickler
    with suppress(AttributeError):
        del _Connection.send


def _configuration() -> dict[str, Any]:
    process: Any = multiprocessing.current_process()
    found: dict[str, Any] = process._config
    return found


def _install(*fields: Any) -> _Setting:
    setting = _Setting(*fields)

    def send(self: Any, obj: Any) -> None:
        if self.readable:  # a pool writes to a one-way pipe; anything else may be a socket
            _usual_send(self, obj)
        else:
            self.send_bytes(setting.dumps(obj))

    _queues._ForkingPickler, _Connection.send = setting, send
    return setting
