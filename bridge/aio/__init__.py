"""The client for asyncio: the same calls, awaitable."""

from bridge.aio.cache import Cache
from bridge.aio.channel import Channel, Request
from bridge.aio.client import Client, connect

__all__ = ["Cache", "Channel", "Client", "Request", "connect"]
