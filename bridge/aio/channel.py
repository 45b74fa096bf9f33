"""The awaitable channel, and its requests."""

from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

from bridge.aio.in_place import NOT_DONE, attempt
from bridge.aio.opening import Opening
from bridge.aio.scheduler import run
from bridge.client import channel as blocking
from bridge.client.channel import Framework, is_ready, next_request, until_finished
from bridge.common.waiting import DEFAULT
from bridge.wire.messages import ChannelStats


class Channel(Opening[blocking.Channel]):
    """From `Client.channel`. It has the methods of `bridge.Channel`, as coroutines."""

    def __init__(self, name: str, opener: Callable[[], Awaitable[blocking.Channel]]) -> None:
        super().__init__(opener, blocking.Channel.close)
        self.name = name

    @property
    def depth(self) -> int:
        return self._blocking.depth

    @property
    def overflow(self) -> str:
        return self._blocking.overflow

    async def send(self, value: Any, *, timeout_s: float | None = DEFAULT) -> None:
        channel = self._opened or await self._open()
        if not is_ready(channel, True, timeout_s) or attempt(channel.send, value) is NOT_DONE:
            await run(partial(channel.send, timeout_s=timeout_s), value)

    async def receive(
        self, timeout_s: float | None = DEFAULT, *, framework: Framework = None
    ) -> Any:
        channel = self._opened or await self._open()
        is_plain = framework is None and is_ready(channel, False, timeout_s)
        if is_plain and (item := attempt(channel.receive)) is not NOT_DONE:
            return item
        return await run(partial(channel.receive, framework=framework), timeout_s)

    async def receive_many(
        self, most: int, timeout_s: float | None = DEFAULT, *, framework: Framework = None
    ) -> list[Any]:
        receive = partial((await self._open()).receive_many, framework=framework)
        return await run(receive, most, timeout_s)

    def claim(self, timeout_s: float | None = DEFAULT, *, framework: Framework = None) -> "_Claim":
        """For an `async with` block."""
        return _Claim(self, timeout_s, framework)

    async def __aiter__(self) -> AsyncIterator[Any]:
        with until_finished():
            while True:
                yield await self.receive(None)

    async def request(
        self, value: Any, *, timeout_s: float | None = DEFAULT, framework: Framework = None
    ) -> Any:
        channel = await self._open()
        return await run(partial(channel.request, timeout_s=timeout_s, framework=framework), value)

    async def requests(self) -> "AsyncIterator[Request]":
        channel = await self._open()
        with until_finished():
            while True:
                yield Request(await run(next_request, channel))

    async def receive_requests(
        self, most: int, timeout_s: float | None = DEFAULT, *, framework: Framework = None
    ) -> "list[Request]":
        receive = partial((await self._open()).receive_requests, framework=framework)
        return [*map(Request, await run(receive, most, timeout_s))]

    async def wait_for_groups(self, count: int, *, timeout_s: float | None = DEFAULT) -> None:
        await run(partial((await self._open()).wait_for_groups, timeout_s=timeout_s), count)

    async def stats(self) -> ChannelStats:
        return await run((await self._open()).stats)

    async def finish(self) -> None:
        await run((await self._open()).finish, completes=True)

    async def delete(self) -> None:
        await run((await self._open()).delete, completes=True)

    async def delete_group(self) -> None:
        await run((await self._open()).delete_group, completes=True)

    async def close(self) -> None:
        await self._shut()


class _Claim:
    def __init__(self, channel: Channel, timeout_s: float | None, framework: Framework) -> None:
        self._arguments = channel, timeout_s, framework

    async def __aenter__(self) -> Any:
        channel, timeout_s, framework = self._arguments
        self._claim = (await channel._open()).claim(timeout_s, framework=framework)
        return await run(self._claim.__enter__)

    async def __aexit__(self, *error: Any) -> None:
        await run(self._claim.__exit__, *error, completes=True)


class Request:
    """One item from `Channel.requests`. If it is dropped unanswered, its sender's call fails."""

    def __init__(self, request: blocking.Request) -> None:
        self.value = request.value
        self._request = request

    async def reply(self, value: Any, *, timeout_s: float | None = DEFAULT) -> None:
        await run(partial(self._request.reply, timeout_s=timeout_s), value)

    async def fail(self, message: object) -> None:
        await run(self._request.fail, message, completes=True)
