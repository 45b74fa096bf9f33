"""The awaitable cache."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from bridge.aio.opening import Opening
from bridge.aio.scheduler import run
from bridge.client.builds.rules import BUILD_WAIT_S, Names, Version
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

    async def get_or_put(
        self,
        key: Key,
        build: Callable[[], Any],
        *,
        version: Version | None = None,
        depends_on: object = None,
        ignore: Names | None = None,
        ttl_s: float | None = None,
        timeout_s: float | None = BUILD_WAIT_S,
    ) -> Any:
        call = partial((await self._open()).get_or_put, key, build, timeout_s=timeout_s)
        call = partial(call, version=version, depends_on=depends_on, ignore=ignore, ttl_s=ttl_s)
        return await run(call)

    async def stats(self) -> CacheStats:
        return await run((await self._open()).stats)
