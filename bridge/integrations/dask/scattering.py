"""Brings a value from a client to its first worker, by the shortest way that is open."""

import asyncio
from contextlib import suppress
from typing import Any

from dask.sizeof import sizeof

from bridge.integrations.dask.shared import Shared

_LEAST_DIRECT_BYTES = 16 << 20  # anything smaller passes the scheduler sooner than a probe fails
_PROBE_S = 0.5


def scatter(client: Any, key: str, shared: Shared) -> Any:
    """Gives its future. A client may be able to reach nothing but the scheduler."""
    options: dict[str, Any] = {}
    may_go_direct = client.direct_to_workers is not False and sizeof(shared) >= _LEAST_DIRECT_BYTES
    if may_go_direct and (worker := client.sync(_reachable_worker, client)):
        options = {"workers": [worker], "direct": True}
    return client.scatter({key: shared}, **options)[key]


async def _reachable_worker(client: Any) -> str | None:
    emptiest = await client.scheduler.bridge_emptiest_worker()
    if emptiest is None:
        return None
    address, server_id = emptiest
    with suppress(Exception):  # on the client's own network, anything may have that address
        identity = await asyncio.wait_for(client.rpc(address).identity(), _PROBE_S)
        if identity["id"] == server_id:
            return str(address)
    return None
