"""The awaitable cache."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from bridge.aio.threads import Opening, on_loop_if_async, run
from bridge.client.building import BUILD_WAIT_S
from bridge.client.cache import Cache as Blocking
from bridge.wire.export_options import Key
from bridge.wire.messages import CacheStats


class Cache(Opening[Blocking]):
    """From `Client.cache`. It has coroutines in place of `bridge.Cache`'s brackets."""

    def __init__(self, opener: Callable[[], Awaitable[Blocking]]) -> None:
        super().__init__(opener, lambda _: None)

    async def get(self, key: Key, default: Any = None) -> Any:
        return await run(partial((await self._open()).get, key, default))

    async def put(self, key: Key, value: Any) -> None:
        await run(partial((await self._open()).__setitem__, key, value))

    async def pop(self, key: Key, default: Any = None) -> Any:
        return await run(partial((await self._open()).pop, key, default))

    async def get_or_put(
        self, key: Key, build: Callable[[], Any], *, timeout_s: float | None = BUILD_WAIT_S
    ) -> Any:
        cache = await self._open()
        return await run(
            partial(cache.get_or_put, key, on_loop_if_async(build), timeout_s=timeout_s)
        )

    async def stats(self) -> CacheStats:
        return await run((await self._open()).stats)
