"""One copy of a value on each host of a Dask cluster. Dask moves the bytes between the hosts."""

from bridge.common.extras import needs

with needs("dask", "bridge.integrations.dask"):
    from bridge.integrations.dask.calls import broadcast, close, get_or_put, put
    from bridge.integrations.dask.plugin import BridgePlugin
    from bridge.integrations.dask.shared import Shared

__all__ = ["BridgePlugin", "Shared", "broadcast", "close", "get_or_put", "put"]
