"""The calls that programs make."""

import pickle
from collections.abc import Callable
from typing import Any

import distributed

from bridge._native import Progress
from bridge.client.builds.recipe import Recipe
from bridge.client.builds.rules import BUILD_WAIT_S, Names, Version, make_rules
from bridge.common.config import Settings
from bridge.common.waiting import limit_of
from bridge.errors import BadRequest
from bridge.integrations.dask import built
from bridge.integrations.dask.flat import Flat, encode
from bridge.integrations.dask.holding import Holding
from bridge.integrations.dask.member import Member, current_member
from bridge.integrations.dask.on_scheduler.spreading import BROADCAST_PREFIX
from bridge.integrations.dask.plugin import BridgePlugin
from bridge.integrations.dask.scattering import scatter
from bridge.integrations.dask.shared import Shared, new_key
from bridge.ref import check_name
from bridge.tensors.context import Detached


def put(value: Any) -> Shared:
    """In a task, copy a value into this host's bridge.

    Args:
        value: Anything that `Client.put` takes.

    Returns:
        What the task is to return, by itself or inside its result.

    Raises:
        BadRequest: This process is no Dask worker with a `BridgePlugin`.
        TooLarge: The value is over the plugin's `max_bytes` or `capacity`.
        UnsupportedType: The value has an object that would have to be pickled.
    """
    member = _require_member("put", "broadcast")
    key = new_key()
    held = member.host.put(key, value)
    member.note_put(held.layout.size_bytes)
    return Shared(key, held)


def get_or_put(
    name: str,
    build: Callable[[], Any],
    *,
    version: Version | None = None,
    depends_on: object = None,
    ignore: Names | None = None,
    ttl_s: float | None = None,
    framework: Any = None,
    timeout_s: float | None = BUILD_WAIT_S,
) -> Any:
    """In a task, this host's copy of the value of `build()`, which the cluster builds once.

    A value is reused only if `build` would make the same again. If the builder fails, or every
    host that had the value is lost, the next task builds.

    Args:
        name: What `close` calls the value.
        build: A function that takes no arguments.
        version: As for `bridge.memoize`. The values of other versions are freed.
        depends_on: As for `bridge.memoize`.
        ignore: As for `bridge.memoize`.
        ttl_s: As for `bridge.memoize`.
        framework: As for `Client.get`.
        timeout_s: How long to wait while other tasks build.

    Raises:
        BadRequest: The caller is a coroutine, or is in no Dask worker with a `BridgePlugin`.
        TimeoutError: Another task was still building after `timeout_s`.
    """
    member = _require_member("get_or_put", "submit a task that calls it")
    if not member.can_wait:
        raise BadRequest("get_or_put waits, so call it in a task that is not a coroutine")
    name = check_name(name, "name")
    recipe = Recipe(build, make_rules(version, depends_on, ignore, ttl_s, None))
    return built.get_or_build(member, name, recipe, framework, limit_of(timeout_s, None))


def close(client: distributed.Client, name: str) -> None:
    """Free every host's copy of a value from `get_or_put`. What tasks have got stays valid.

    Args:
        client: Dask's, which must be a blocking one.
        name: The one that `get_or_put` was given.
    """
    name = check_name(name, "name")
    _settings_of(client, "close")
    _ask(client, "bridge_close", name=name)


def broadcast(client: distributed.Client, value: Any) -> "distributed.Future[Shared]":
    """Put one copy of a value on each host.

    Args:
        client: Dask's, which must be a blocking one.
        value: Anything that `Client.put` takes.

    Returns:
        A future of the value's `Shared`. The copies are freed when the last such future has gone.

    Raises:
        BadRequest: The cluster has no `BridgePlugin`.
        TooLarge: The value is over the plugin's `max_bytes` or `capacity`.
        UnsupportedType: The value has an object that would have to be pickled.
    """
    settings = _settings_of(client, "broadcast")
    context = Detached(settings.pickle, settings.max_bytes or settings.capacity)
    payload = encode(value, context, Progress())
    context.policy.check_size(payload.layout.size_bytes)
    flat = Flat.borrowing(payload)
    key = new_key()
    held: Holding | Flat = flat
    if member := current_member():  # then Dask may hand on the very object, and never its bytes
        held = member.host.land(key, flat) or flat.copy()
    future: distributed.Future[Shared] = scatter(client, BROADCAST_PREFIX + key, Shared(key, held))
    _ask(client, "bridge_spread", key=future.key)
    return future


def _require_member(call: str, otherwise: str) -> Member:
    member = current_member()
    if member is None:
        raise BadRequest(
            f"{call} is for a task on a cluster with a BridgePlugin; elsewhere, {otherwise}"
        )
    return member


def _ask(client: Any, op: str, **fields: Any) -> Any:
    return client.sync(getattr(client.scheduler, op), **fields)


def _settings_of(client: Any, call: str) -> Settings:
    if client.asynchronous:
        raise BadRequest(f"{call} needs a blocking client, and this one is asynchronous")
    name = BridgePlugin.name
    pickled = client.run_on_scheduler(
        lambda dask_scheduler: dask_scheduler.worker_plugins.get(name)
    )
    if pickled is None:
        raise BadRequest(f"{call} needs client.register_plugin(BridgePlugin()) first")
    plugin: BridgePlugin = pickle.loads(pickled)
    return plugin._settings
