"""Tells a `Shared` that Dask is sending to another process whether its bytes have to go too.

An address cannot tell. The scheduler may be on this host and pass the value on, and two hosts may
have one address behind their translation. So each worker names its host as it connects.
"""

import asyncio
import traceback
from collections.abc import Collection
from contextvars import ContextVar
from typing import Any

from distributed.comm.core import CommClosedError

_HOST_FIELD = "bridge-host"  # in the handshake of a connection


class Undeliverable(BaseException):
    """Dask would make any `Exception` the result of the task, where this has it look elsewhere."""


class Delivery:
    """One answer to a request for data. Its sender keeps the values until they have arrived."""

    def __init__(self, host_id: str) -> None:
        self.host_id = host_id  # the recipient's. Empty for a client or the scheduler.
        self.landed: set[str] = set()  # the keys of values that have just reached that host
        self.carried: set[str] = set()  # those of the values whose bytes this has
        self.has_arrived = False
        self.is_settled = asyncio.Event()  # it has arrived or failed, or it carries no bytes


_current: ContextVar[Delivery | None] = ContextVar("bridge.delivery", default=None)
current_delivery = _current.get


def release_locals(error: BaseException | None) -> None:
    """Its frames would keep their values in the arena for as long as it is kept."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


class Deliveries:
    """Stands in front of the worker's own handler of requests for data, until it is removed."""

    def __init__(self, worker: Any, host_id: str) -> None:
        self._worker = worker
        self._under_way: dict[tuple[str, Any], Delivery] = {}  # by the host and Dask's key
        self._get_data = worker.handlers["get_data"]
        worker.handlers["get_data"] = self._deliver
        self._name_host(host_id)

    def remove(self) -> None:
        self._worker.handlers["get_data"] = self._get_data
        self._name_host("")

    def _name_host(self, host_id: str) -> None:
        pool = self._worker.rpc
        fields = pool.connection_args.get("handshake_overrides", {}) | {_HOST_FIELD: host_id}
        pool.connection_args = pool.connection_args | {"handshake_overrides": fields}
        pool.collect()  # the idle connections, which have had their handshakes

    async def _deliver(
        self, comm: Any, keys: Collection[Any], serializers: Any = None, **request: Any
    ) -> Any:
        """Of several workers on one host that ask at once, only the first is sent the bytes."""
        delivery = Delivery(comm.remote_info.get(_HOST_FIELD, ""))
        places = [(delivery.host_id, key) for key in keys] if delivery.host_id else []
        firsts = {self._under_way.setdefault(place, delivery) for place in places}
        try:
            for earlier in firsts - {delivery}:
                await earlier.is_settled.wait()
                if earlier.has_arrived:
                    delivery.landed |= earlier.carried
            sending = _Sending(comm, delivery)
            answer = await self._get_data(sending, keys=keys, serializers=serializers, **request)
            delivery.has_arrived = True
            return answer
        except BaseException as error:
            release_locals(error)  # Dask's log keeps the error
            raise
        finally:
            delivery.is_settled.set()
            for place in places:
                if self._under_way.get(place) is delivery:
                    del self._under_way[place]


class _Sending:
    """A connection whose writes are a delivery. Nothing else is, least of all a spill to disk."""

    def __init__(self, comm: Any, delivery: Delivery) -> None:
        self._comm = comm
        self._delivery = delivery

    def __getattr__(self, name: str) -> Any:
        return getattr(self._comm, name)

    async def write(self, message: Any, **options: Any) -> Any:
        token = _current.set(self._delivery)
        try:
            size_bytes = await self._comm.write(message, **options)
        except Undeliverable as error:
            raise CommClosedError(str(error)) from None
        finally:
            _current.reset(token)
        if not self._delivery.carried:
            self._delivery.is_settled.set()
        return size_bytes
