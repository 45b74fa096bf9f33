"""What the awaitable objects have in common."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Generator
from functools import partial, wraps
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from bridge.aio.scheduler import run
from bridge.errors import BadRequest

P = ParamSpec("P")
R = TypeVar("R")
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


def awaitable(
    method: Callable[Concatenate[T, P], R],
) -> Callable[Concatenate[Opening[T], P], Coroutine[Any, Any, R]]:
    """A method of the blocking counterpart, as a coroutine with the same parameters."""

    @wraps(method)
    async def call(self: Opening[T], /, *arguments: P.args, **options: P.kwargs) -> R:
        blocking = await self._open() if self._opened is None else self._opened
        return await run(partial(method, blocking, *arguments, **options))

    return call
