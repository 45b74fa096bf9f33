"""The awaitable client. The blocking one does the work."""

from collections.abc import Callable, Coroutine, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cached_property, partial, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from bridge import api
from bridge.aio.channel import Channel
from bridge.aio.threads import Opening, finish, run
from bridge.client.backends.link import WouldWait
from bridge.client.channel import Channel as BlockingChannel
from bridge.client.client import Client as Blocking
from bridge.client.lowlevel import Immediate, LowLevel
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
        if now and is_plain and self._immediate:
            with suppress(WouldWait):
                return now(self._immediate, *arguments, **options)
        # A name has been taken over for good, and its old handle closed.
        undo: Any = client.close if exports and options.get("name") is None else None
        return await run(partial(method, client, *arguments, **options), undo)

    return call


class Client(Opening[Blocking]):
    """From `bridge.aio.connect`. It has the methods of `bridge.Client`, as coroutines."""

    def __init__(self, endpoint: str | None, settings: dict[str, Any]) -> None:
        connect = partial(api.connect, endpoint, **settings)
        super().__init__(partial(run, connect, Blocking.disconnect), Blocking.disconnect)

    @cached_property
    def _immediate(self) -> Immediate | None:
        return LowLevel(self._blocking).immediate()

    put = _awaitable(Blocking.put, _export_now, exports=True)
    to_dlpack = _awaitable(Blocking.to_dlpack, _export_now, exports=True)
    to_arrow = _awaitable(Blocking.to_arrow, exports=True)
    get = _awaitable(Blocking.get, Immediate.get)
    from_dlpack = _awaitable(Blocking.from_dlpack)
    from_arrow = _awaitable(Blocking.from_arrow)
    empty = _awaitable(Blocking.empty)
    lookup = _awaitable(Blocking.lookup)
    stats = _awaitable(Blocking.stats)

    @property
    def endpoint(self) -> str:
        return self._blocking.endpoint

    async def close(self, ref: RefLike) -> None:
        """Close a handle for everyone. It completes even if it is cancelled."""
        client = await self._open()
        with suppress(WouldWait):
            if self._immediate:
                return self._immediate.close(ref)
        return await finish(partial(client.close, ref))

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
        if self._opened:
            self._immediate = None  # it would keep the client attached
        await super()._shut()


def connect(endpoint: str | None = None, **settings: Any) -> Client:
    """As `bridge.connect`. Await the result, or enter it with `async with`."""
    return Client(endpoint, settings)
