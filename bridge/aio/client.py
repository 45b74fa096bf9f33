"""The awaitable client. The blocking one does the work."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractContextManager, asynccontextmanager
from functools import partial
from typing import Any

from bridge import api
from bridge.aio import threads
from bridge.aio.cache import Cache
from bridge.aio.channel import Channel
from bridge.aio.opening import Opening, awaitable
from bridge.aio.scheduler import run
from bridge.client.cache import Cache as BlockingCache
from bridge.client.channel import Channel as BlockingChannel
from bridge.client.client import Client as Blocking
from bridge.common.waiting import DEFAULT
from bridge.ref import RefLike
from bridge.wire.messages import Overflow


class Client(Opening[Blocking]):
    """From `bridge.aio.connect`. It has the methods of `bridge.Client`, as coroutines."""

    def __init__(self, endpoint: str | None, settings: dict[str, Any]) -> None:
        connect = partial(api.connect, endpoint, **settings)  # which may have to start a worker
        super().__init__(partial(threads.run, connect, Blocking.disconnect), Blocking.disconnect)

    put = awaitable(Blocking.put)
    to_dlpack = awaitable(Blocking.to_dlpack)
    to_arrow = awaitable(Blocking.to_arrow)
    get = awaitable(Blocking.get)
    footprint = awaitable(Blocking.footprint)
    get_or_put = awaitable(Blocking.get_or_put)
    from_dlpack = awaitable(Blocking.from_dlpack)
    from_arrow = awaitable(Blocking.from_arrow)
    empty = awaitable(Blocking.empty)
    lookup = awaitable(Blocking.lookup)
    names = awaitable(Blocking.names)
    stats = awaitable(Blocking.stats)

    @property
    def endpoint(self) -> str:
        return self._blocking.endpoint

    async def close(self, ref: RefLike) -> None:
        """Close a handle for everyone. It completes even if it is cancelled."""
        await run((await self._open()).close, ref, completes=True)

    @asynccontextmanager
    async def lock(self, name: str, *, timeout_s: float | None = DEFAULT) -> AsyncIterator[None]:
        """A lock among all processes and tasks, for an `async with` block."""
        lock, failure = (await self._open()).lock(name, timeout_s=timeout_s), None
        await run(lock.__enter__)
        try:
            yield
        except BaseException as error:
            failure = type(error)
            raise
        finally:
            await run(lock.__exit__, failure, completes=True)

    def cache(
        self,
        name: str,
        *,
        max_bytes: int | str | None = None,
        ttl_s: float | None = None,
        framework: str | Sequence[str] | None = None,
    ) -> Cache:
        """It is opened when it is awaited or first used."""

        async def opener() -> BlockingCache:
            client = await self._open()
            call = partial(client.cache, name, max_bytes=max_bytes, ttl_s=ttl_s)
            return await run(partial(call, framework=framework))

        return Cache(opener)

    def allocating(self) -> AbstractContextManager[None]:
        """A plain `with` block, for this task. It never waits for room."""
        return self._blocking.allocating()

    def channel(
        self,
        name: str,
        *,
        depth: int | None = None,
        overflow: Overflow | None = None,
        group: str | None = None,
        framework: str | Sequence[str] | None = None,
        durable: bool = False,
        senders: int | None = None,
        max_tries: int | None = None,
    ) -> Channel:
        """It is opened when it is awaited, entered or first used."""
        options: dict[str, Any] = {"depth": depth, "overflow": overflow, "group": group}
        options |= {"durable": durable, "senders": senders, "max_tries": max_tries}

        async def opener() -> BlockingChannel:
            client = await self._open()
            return await run(partial(client.channel, name, framework=framework, **options))

        return Channel(name, opener)

    async def disconnect(self) -> None:
        await self._shut()


def connect(endpoint: str | None = None, **settings: Any) -> Client:
    """As `bridge.connect`. Await the result, or enter it with `async with`."""
    return Client(endpoint, settings)
