"""The awaitable cache."""

from collections.abc import Awaitable, Callable
from typing import Any

from bridge.aio.opening import Opening, awaitable
from bridge.aio.scheduler import run
from bridge.client.cache import Cache as Blocking
from bridge.client.cache_keys import Key
from bridge.wire.messages import CacheStats


class Cache(Opening[Blocking]):
    """From `Client.cache`. It has coroutines in place of `bridge.Cache`'s brackets."""

    def __init__(self, opener: Callable[[], Awaitable[Blocking]]) -> None:
        super().__init__(opener, lambda _: None)

    async def get(self, key: Key, default: Any = None) -> Any:
        return await run((await self._open()).get, key, default)

    async def put(self, key: Key, value: Any) -> None:
        await run((await self._open()).__setitem__, key, value)

    async def pop(self, key: Key, default: Any = None) -> Any:
        return await run((await self._open()).pop, key, default)

    async def setdefault(self, key: Key, default: Any = None) -> Any:
        return await run((await self._open()).setdefault, key, default)

    async def popitem(self) -> tuple[Key, Any]:
        return await run((await self._open()).popitem)

    async def contains(self, key: Key) -> bool:
        return await run((await self._open()).__contains__, key)

    async def keys(self) -> list[Key]:
        return list(await run(iter, await self._open()))

    async def clear(self) -> None:
        await run((await self._open()).clear)

    get_or_put = awaitable(Blocking.get_or_put)

    async def stats(self) -> CacheStats:
        return await run((await self._open()).stats)
