"""The three ways in: `connect`, `serve` and `subscribe`."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from bridge.common import config
from bridge.common.config import Settings
from bridge.common.endpoint import Address, Endpoint, locate
from bridge.common.warning import warn
from bridge.errors import WorkerTimeout, WorkerUnavailable
from bridge.supervisor import launch
from bridge.telemetry.batches import BatchSubscriber
from bridge.telemetry.subscriber import Subscriber
from bridge.wire.transport import once_started

if TYPE_CHECKING:
    from bridge.client.client import Client

T = TypeVar("T")


def connect(endpoint: str | None = None, **settings: Any) -> "Client":
    """Connect to a worker.

    With no endpoint, uses `$BRIDGE_ENDPOINT`, or else this user's default worker, which is started
    if it is not running. A `tcp://` endpoint takes `client_key` and `worker_key`. `wait_s` is how
    long to wait for a worker that has yet to start.
    """
    from bridge.client import references  # noqa: F401  # it says how to pickle what `get` gives
    from bridge.client.client import Client  # loads NumPy
    from bridge.client.lowlevel import LowLevel

    loaded = config.load("client", {**settings, "endpoint": endpoint})
    config_path = settings.get("config")
    client = _reach(lambda found: Client(found, loaded), loaded, config_path)
    if loaded.endpoint is None:
        _tell_of_ignored(config_path, LowLevel(client).worker_settings)
    return client


def _tell_of_ignored(config_path: object, in_force: dict[str, Any]) -> None:
    """The default worker has the settings of whichever program started it."""
    ignored = [
        f"{key} is {in_force[key]!r}, not {value!r}"
        for key, value in config.for_worker_only(config_path).items()
        if in_force.get(key, value) != value
    ]
    if ignored:
        warn(
            f"the default worker ignores some of this program's settings: {'; '.join(ignored)}. "
            "Restart it with `bridge stop`, or start a worker with `bridge serve`"
        )


def subscribe(
    endpoint: str | None = None, *, with_marks: bool = False, **settings: Any
) -> Subscriber:
    """Listen to a worker's events, finding it as `connect` does. No later event is missed.

    `with_marks` adds an event for each transfer's time on its stream.
    """
    loaded = config.load("client", {**settings, "endpoint": endpoint})
    return _reach(
        lambda found: Subscriber(found, loaded.timeout_s, with_marks),
        loaded,
        settings.get("config"),
    )


def follow(settings: dict[str, Any]) -> BatchSubscriber:
    """`subscribe`, for the commands that record everything."""
    loaded = config.load("client", {**settings, "endpoint": settings.get("endpoint")})
    return _reach(
        lambda found: BatchSubscriber(found, loaded.timeout_s, True), loaded, settings.get("config")
    )


def serve(endpoint: str | None = None, **settings: Any) -> launch.Worker:
    """Start a worker process, at a new private endpoint unless this or a config file names one."""
    # That variable points at a worker that exists already.
    environ = {name: value for name, value in os.environ.items() if name != "BRIDGE_ENDPOINT"}
    loaded = config.load("worker", {**settings, "endpoint": endpoint}, environ)
    found = Endpoint.private() if loaded.endpoint is None else Endpoint.parse(loaded.endpoint)
    return launch.Worker(found, loaded)


def _reach(open_at: Callable[[Address], T], loaded: Settings, config_path: Any) -> T:
    found = locate(loaded)
    if loaded.endpoint is None and isinstance(found, Endpoint):
        launch.ensure_default(found, config_path)
        try:
            return open_at(found)
        except WorkerTimeout:
            raise
        except WorkerUnavailable:  # it was just leaving
            launch.ensure_default(found, config_path)
    return once_started(loaded.wait_s, lambda: open_at(found))
