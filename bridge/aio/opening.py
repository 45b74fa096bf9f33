"""What the awaitable objects have in common."""

import asyncio
from collections.abc import Awaitable, Callable, Generator
from typing import Any, Generic, Self, TypeVar

from bridge.aio.scheduler import run
from bridge.errors import BadRequest

T = TypeVar("T")


class Opening(Generic[T]):
    """Opens its blocking counterpart when it is awaited, entered or first used."""

    def __init__(self, opener: Callable[[], Awaitable[T]], close: Callable[[T], object]) -> None:
        self._opened: T | None = None
        self._opener, self._close = opener, close
        self._lock = asyncio.Lock()

    async def _open(self) -> T:
        if self._opened is None:
            async with self._lock:
                if self._opened is None:
                    self._opened = await self._opener()
        return self._opened

    async def _shut(self) -> None:
        if self._opened is not None:
            await run(self._close, self._opened, completes=True)

    @property
    def _blocking(self) -> T:
        if self._opened is None:
            raise BadRequest(f"await this {type(self).__name__} first, or use `async with`")
        return self._opened

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        await self._open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._shut()
