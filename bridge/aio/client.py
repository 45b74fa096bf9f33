"""The awaitable client. The blocking one does the work."""

from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from bridge import api
from bridge.aio.cache import Cache
from bridge.aio.channel import Channel
from bridge.aio.threads import Opening, finish, on_loop_if_async, run
from bridge.client.backends.link import WouldWait
from bridge.client.building import BUILD_WAIT_S
from bridge.client.cache import Cache as BlockingCache
from bridge.client.channel import Channel as BlockingChannel
from bridge.client.client import Client as Blocking
from bridge.client.locks import Ticket
from bridge.client.lowlevel import Immediate, LowLevel
from bridge.common.waiting import DEFAULT
from bridge.errors import WorkerUnavailable
from bridge.ref import Ref, RefLike
from bridge.wire.messages import Overflow

P = ParamSpec("P")
T = TypeVar("T")

_SMALL_BYTES = 64 << 10  # copying this takes less than waking a thread


def _export_now(immediate: Immediate, value: Any) -> Ref:
    if type(value) is not np.ndarray or value.nbytes > _SMALL_BYTES:
        raise WouldWait
    return immediate.put(value)


def _awaitable(
    method: Callable[Concatenate[Blocking, P], T],
    now: Callable[..., T] | None = None,
    exports: bool = False,
) -> "Callable[Concatenate[Client, P], Coroutine[Any, Any, T]]":
    """`now` tries a call with no options but `take` on the loop's own thread, without waiting."""

    @wraps(method)
    async def call(self: "Client", /, *arguments: P.args, **options: P.kwargs) -> T:
        client = await self._open()
        is_plain = len(arguments) == 1 and options.keys() <= (set() if exports else {"take"})
        if now and is_plain and (immediate := self._immediate()):
            with suppress(WouldWait):
                return now(immediate, *arguments, **options)
        # A name has been taken over for good, and its old handle closed.
        undo: Any = client.close if exports and options.get("name") is None else None
        return await run(partial(method, client, *arguments, **options), undo)

    return call


class Client(Opening[Blocking]):
    """From `bridge.aio.connect`. It has the methods of `bridge.Client`, as coroutines."""

    def __init__(self, endpoint: str | None, settings: dict[str, Any]) -> None:
        connect = partial(api.connect, endpoint, **settings)
        super().__init__(partial(run, connect, Blocking.disconnect), Blocking.disconnect)
        self._known: Immediate | None = None

    def _immediate(self) -> Immediate | None:
        """None also from the end of a service until a blocking call has reached the next."""
        if not (self._known and self._known.is_up()):
            made = LowLevel(self._blocking).immediate()
            self._known = made if made and made.is_up() else None
        return self._known

    put = _awaitable(Blocking.put, _export_now, exports=True)
    to_dlpack = _awaitable(Blocking.to_dlpack, _export_now, exports=True)
    to_arrow = _awaitable(Blocking.to_arrow, exports=True)
    get = _awaitable(Blocking.get, Immediate.get)
    from_dlpack = _awaitable(Blocking.from_dlpack)
    from_arrow = _awaitable(Blocking.from_arrow)
    empty = _awaitable(Blocking.empty)
    lookup = _awaitable(Blocking.lookup)
    names = _awaitable(Blocking.names)
    stats = _awaitable(Blocking.stats)

    @property
    def endpoint(self) -> str:
        return self._blocking.endpoint

    async def close(self, ref: RefLike) -> None:
        """Close a handle for everyone. It completes even if it is cancelled."""
        client = await self._open()
        with suppress(WouldWait):
            if immediate := self._immediate():
                return immediate.close(ref)
        return await finish(partial(client.close, ref))

    async def get_or_put(
        self,
        name: str,
        build: Callable[[], Any],
        *,
        version: str | int | None = None,
        persist: bool = False,
        framework: str | Sequence[str] | None = None,
        timeout_s: float | None = BUILD_WAIT_S,
    ) -> Any:
        """As the blocking one. A plain `build` runs on a thread, an `async` one on the loop."""
        client = await self._open()
        call = partial(client.get_or_put, name, on_loop_if_async(build), version=version)
        return await run(partial(call, persist=persist, framework=framework, timeout_s=timeout_s))

    @asynccontextmanager
    async def lock(self, name: str, *, timeout_s: float | None = DEFAULT) -> AsyncIterator[None]:
        """A lock among all processes and tasks, for an `async with` block."""
        client = await self._open()
        ticket = await run(lambda: LowLevel.live(client).take_lock(name, timeout_s), Ticket.release)
        try:
            yield
        except BaseException:
            with suppress(WorkerUnavailable):
                await finish(ticket.release)
            raise
        await finish(ticket.release)

    def cache(
        self,
        name: str,
        *,
        max_bytes: int | str | None = None,
        framework: str | Sequence[str] | None = None,
    ) -> Cache:
        """It is opened when it is awaited or first used."""

        async def opener() -> BlockingCache:
            client = await self._open()
            return await run(partial(client.cache, name, max_bytes=max_bytes, framework=framework))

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
    ) -> Channel:
        """It is opened when it is awaited, entered or first used."""

        options: dict[str, Any] = {"depth": depth, "overflow": overflow, "group": group}

        async def opener() -> BlockingChannel:
            open_it = partial((await self._open()).channel, name, framework=framework, **options)
            return await run(open_it, BlockingChannel.close)

        return Channel(name, opener)

    async def disconnect(self) -> None:
        await self._shut()

    async def _shut(self) -> None:
        try:
            await super()._shut()
        finally:
            self._known = None  # it would keep the client attached


def connect(endpoint: str | None = None, **settings: Any) -> Client:
    """As `bridge.connect`. Await the result, or enter it with `async with`."""
    return Client(endpoint, settings)
