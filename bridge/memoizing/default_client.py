"""The client of memoized functions that were given none."""

from contextlib import suppress

from bridge import api
from bridge.client.client import Client
from bridge.client.connection import Connection
from bridge.common import config, cooperative
from bridge.common.config import Settings
from bridge.common.endpoint import locate
from bridge.errors import WorkerTimeout, WorkerUnavailable

_clients: dict[tuple[str, Settings], Client] = {}


def live() -> Connection:
    """It connects as `bridge.connect()` does, so it starts the default worker again if need be."""
    settings = config.load("client", {})
    key = locate(settings).url, settings
    if client := _clients.get(key):
        try:
            return client._live()
        except WorkerTimeout:
            raise
        except WorkerUnavailable:
            with suppress(KeyError):
                del _clients[key]
    # There is no lock, since a signal handler may call it. Of several clients, one is kept.
    return _clients.setdefault(key, cooperative.offloaded(api.connect))._live()
