"""One bridge on each host of a Dask cluster, and one copy of a value on each host that uses it."""

from bridge.common.extras import needs

with needs("dask", "bridge.integrations.dask"):
    from bridge.integrations.dask.plugin import BridgePlugin
    from bridge.integrations.dask.sharing import Shared, broadcast, close, get_or_put, put

__all__ = ["BridgePlugin", "Shared", "broadcast", "close", "get_or_put", "put"]
