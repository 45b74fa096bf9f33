"""Pickles records and caches as references, which this user's other processes here can open.

Any other pickle of records has the items themselves, since it may be on its way to a file.
"""

import copyreg
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any

from bridge.client import lost
from bridge.client.cache import Cache
from bridge.client.client import Client
from bridge.client.lowlevel import LowLevel
from bridge.codecs.converters.chunks import Chunked
from bridge.codecs.converters.own import COLLECTIONS
from bridge.common import config
from bridge.common.endpoint import locate
from bridge.common.warning import never_raising
from bridge.errors import BridgeError, HandleNotFound, WorkerUnavailable
from bridge.wire.export_options import make_options

_clients: dict[tuple[str, bool], Client] = {}


def client_at(endpoint: str, may_pickle: bool = False) -> Client:
    """This process's own client of that worker, which lasts as long as the process does."""
    with suppress(KeyError, WorkerUnavailable):
        client = _clients[endpoint, may_pickle]
        LowLevel(client).require_worker()
        return client
    settings = config.load("client", {"endpoint": endpoint, "pickle": may_pickle})
    client = _clients[endpoint, may_pickle] = Client(locate(settings), settings)
    return client


@never_raising()
def reduce_records(records: Chunked) -> Any:
    stored = records._stored
    if stored is None or not all(region.in_arena for region in stored.chunks.regions):
        return records.__reduce__()
    endpoint = stored.context.transport.endpoint.url
    try:
        client = LowLevel(client_at(endpoint))
        # The handle that it came from may be closed at any time, so it gets one of its own.
        if not (stored.own_handle and client.is_open(stored.own_handle)):
            stored.own_handle = client.export(records, make_options("records", transient=True))
            client.close_with(records, stored.own_handle)
    except BridgeError:  # its worker has gone, but its memory is still here
        return records.__reduce__()
    first = stored.first_handle
    ids = [stored.own_handle, first if isinstance(first, str) else first.ref]
    return _open, (endpoint, ids, stored.context.may_pickle, tuple(stored.choice))


def _open(endpoint: str, ids: list[str], may_pickle: bool, choice: Any) -> Any:
    """Whoever unpickles this has chosen to trust its sender, who was allowed `may_pickle`."""
    return lost.open_reference(lambda: _records_in(client_at(endpoint, may_pickle), ids, choice))


def _records_in(client: Client, ids: list[str], choice: Any) -> Any:
    for ref_id in filter(None, ids):
        with suppress(HandleNotFound):
            return client.get(ref_id, framework=list(filter(None, choice[:2])))
    raise HandleNotFound(
        "these Records, or this RecordMap, were pickled as a reference, and their handle has been "
        "closed: keep it open, or keep them in the process that pickled them"
    )


def _reduce_cache(cache: Cache) -> Any:
    context = cache._home.live().context
    where = context.transport.endpoint.url, context.may_pickle
    return _open_cache, (*where, cache.name, cache._framework)


def _open_cache(endpoint: str, may_pickle: bool, name: str, choice: Any) -> Any:
    """It sets no limit, since the cache's may have changed since it was pickled."""
    return lost.open_reference(
        lambda: client_at(endpoint, may_pickle).cache(name, framework=choice)
    )


for collection in COLLECTIONS:
    ForkingPickler.register(collection, reduce_records)
copyreg.pickle(Cache, _reduce_cache)
