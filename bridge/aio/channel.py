"""The awaitable channel, and its requests."""

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

from bridge.aio.threads import Opening, finish, run
from bridge.client import channel as blocking
from bridge.client.channel import Framework, next_request, until_finished
from bridge.common.waiting import DEFAULT


class Channel(Opening[blocking.Channel]):
    """From `Client.channel`. It has the methods of `bridge.Channel`, as coroutines."""

    def __init__(self, name: str, opener: Callable[[], Awaitable[blocking.Channel]]) -> None:
        super().__init__(opener, blocking.Channel.close)
        self.name = name
        # What came just as its receive was cancelled, for the next one.
        self._items: deque[Any] = deque()
        self._requests: deque[Any] = deque()

    @property
    def depth(self) -> int:
        return self._blocking.depth

    @property
    def overflow(self) -> str:
        return self._blocking.overflow

    async def send(self, value: Any, *, timeout_s: float | None = DEFAULT) -> None:
        await run(partial((await self._open()).send, value, timeout_s=timeout_s))

    async def receive(
        self, timeout_s: float | None = DEFAULT, *, framework: Framework = None
    ) -> Any:
        channel = await self._open()
        return await self._next(
            self._items, partial(channel.receive, timeout_s, framework=framework)
        )

    async def __aiter__(self) -> AsyncIterator[Any]:
        with until_finished():
            while True:
                yield await self.receive(None)

    async def request(
        self, value: Any, *, timeout_s: float | None = DEFAULT, framework: Framework = None
    ) -> Any:
        channel = await self._open()
        return await run(partial(channel.request, value, timeout_s=timeout_s, framework=framework))

    async def requests(self) -> "AsyncIterator[Request]":
        channel = await self._open()
        with until_finished():
            while True:
                yield Request(await self._next(self._requests, partial(next_request, channel)))

    async def wait_for_groups(self, count: int, *, timeout_s: float | None = DEFAULT) -> None:
        await run(partial((await self._open()).wait_for_groups, count, timeout_s=timeout_s))

    async def finish(self) -> None:
        await finish((await self._open()).finish)

    async def delete(self) -> None:
        await finish((await self._open()).delete)

    async def close(self) -> None:
        await self._shut()

    async def _shut(self) -> None:
        self._items.clear()
        self._requests.clear()
        await super()._shut()

    async def _next(self, kept: deque[Any], receive: Callable[[], Any]) -> Any:
        return kept.popleft() if kept else await run(receive, kept.append)


class Request:
    """One item from `Channel.requests`. If it is dropped unanswered, its sender's call fails."""

    def __init__(self, request: blocking.Request) -> None:
        self.value = request.value
        self._request = request

    async def reply(self, value: Any, *, timeout_s: float | None = DEFAULT) -> None:
        await run(partial(self._request.reply, value, timeout_s=timeout_s))

    async def fail(self, message: object) -> None:
        await finish(partial(self._request.fail, message))
