"""The awaitable cache."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from bridge.aio.opening import Opening
from bridge.aio.scheduler import blocking_build, run
from bridge.client.building import BUILD_WAIT_S
from bridge.client.cache import Cache as Blocking
from bridge.wire.export_options import Key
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

    async def contains(self, key: Key) -> bool:
        return await run((await self._open()).__contains__, key)

    async def keys(self) -> list[Key]:
        return list(await run(iter, await self._open()))

    async def clear(self) -> None:
        await run((await self._open()).clear)

    async def get_or_put(
        self, key: Key, build: Callable[[], Any], *, timeout_s: float | None = BUILD_WAIT_S
    ) -> Any:
        call = partial((await self._open()).get_or_put, timeout_s=timeout_s)
        return await run(call, key, blocking_build(build))

    async def stats(self) -> CacheStats:
        return await run((await self._open()).stats)
