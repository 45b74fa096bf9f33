"""The decorator."""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from importlib import import_module
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, overload

from bridge.client.builds.rules import Names, Version, make_rules
from bridge.client.cache_home import check_max_bytes
from bridge.client.client import Client
from bridge.client.connection import Live
from bridge.dependencies.snapshot import adopt_caller
from bridge.dependencies.walk import OPTIONS
from bridge.errors import BadRequest
from bridge.frameworks.known import parse_choice
from bridge.memoizing import default_client
from bridge.memoizing.memoized import Memoized, Options
from bridge.wire.messages import CacheStats

if TYPE_CHECKING:
    from bridge import aio

P = ParamSpec("P")
Q = ParamSpec("Q")
R_co = TypeVar("R_co", covariant=True)
R = TypeVar("R")


class MemoizedFunction(Protocol[P, R_co]):
    @property
    def __wrapped__(self) -> Callable[P, R_co]: ...

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def clear(self) -> None: ...

    def stats(self) -> CacheStats: ...

    @overload
    def __get__(self, instance: None, owner: type, /) -> Self: ...

    @overload
    def __get__(
        self: "MemoizedFunction[Concatenate[Any, Q], R]", instance: object, owner: type, /
    ) -> "MemoizedFunction[Q, R]": ...


class _Decorator(Protocol):
    def __call__(self, function: Callable[P, R], /) -> MemoizedFunction[P, R]: ...


@overload
def memoize(function: Callable[P, R], /) -> MemoizedFunction[P, R]: ...


@overload
def memoize(
    *,
    version: Version | None = None,
    depends_on: object = None,
    ignore: Names | None = None,
    ttl_s: float | None = None,
    max_bytes: int | str | None = None,
    persist: bool = False,
    framework: str | Sequence[str] | None = None,
    readonly: bool = False,
    client: "Client | aio.Client | None" = None,
) -> _Decorator: ...


def memoize(
    function: Any = None,
    /,
    *,
    version: Version | None = None,
    depends_on: object = None,
    ignore: Names | None = None,
    ttl_s: float | None = None,
    max_bytes: int | str | None = None,
    persist: bool = False,
    framework: str | Sequence[str] | None = None,
    readonly: bool = False,
    client: "Client | aio.Client | None" = None,
) -> Any:
    """Have one process make each call of a function, and let all others share its result.

    A result is reused only while the arguments, the code, the libraries, the variables and the
    files that it came from are the same. It may be anything that can be pickled. A caller may
    write to it, and nobody else sees that. Exceptions are not stored.

    Args:
        function: A function, a method or a coroutine function.
        version: Change it to have every result built again.
        depends_on: Further paths and values that the results depend on. A function that takes no
            arguments is called each time, and what it returns counts.
        ignore: The arguments, variables and paths that do not change a result.
        ttl_s: How long a result may be reused.
        max_bytes: The most memory that the function's results may take.
        persist: Also keep the results in the worker's `data_dir`.
        framework: As for `Client.get`.
        readonly: A promise not to write to tensors on a GPU, which are then shared and not copied.
        client: The client to use. By default it connects as `bridge.connect()` does.

    Returns:
        The function, with `clear()`, `stats()` and `__wrapped__`. A call of it raises
        `UnsupportedType` if an argument cannot be digested, or the result cannot be stored.
    """
    options = Options(
        make_rules(version, depends_on, ignore, ttl_s, persist or None),
        check_max_bytes(max_bytes),
        parse_choice(framework),
        bool(readonly),
        live_of(client),
    )

    def decorate(function: Any) -> Any:
        return _wrap(function, options)

    return decorate if function is None else decorate(function)


def live_of(client: Any) -> Live:
    if client is None:
        return default_client.live
    if isinstance(client, Client):
        return client._live
    if not isinstance(client, import_module("bridge.aio").Client):
        raise BadRequest(f"client: expected what `connect` gives, got {type(client).__name__}")
    return lambda: client._blocking._live()


def _wrap(function: Any, options: Options) -> Any:
    if isinstance(function, staticmethod | classmethod):
        return type(function)(_wrap(function.__func__, options))
    if not callable(function):
        raise BadRequest(
            f"memoize: expected a function, got {type(function).__name__}; options go by keyword"
        )
    adopt_caller(function)
    memoized = Memoized(function, options)

    def call(*args: Any, **kwargs: Any) -> Any:
        return memoized.call(args, kwargs)

    async def await_call(*args: Any, **kwargs: Any) -> Any:
        from bridge.aio.scheduler import run  # which loads asyncio

        return await run(memoized.call, args, kwargs)

    wrapper = await_call if inspect.iscoroutinefunction(function) else call
    wraps(function, updated=() if isinstance(function, type) else ("__dict__",))(wrapper)
    vars(wrapper).update(clear=memoized.clear, stats=memoized.stats)
    vars(wrapper)[OPTIONS] = memoized.dependencies
    return wrapper
