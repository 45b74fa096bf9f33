"""Hand tensors and Arrow tables between processes without copying them.

The names in `__all__` are the public interface. The other submodules are private.
"""

import pkgutil
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if find_spec("bridge._native") is None:
    # A source checkout shadows the installed package: take the compiled module from that.
    __path__ = pkgutil.extend_path(__path__, __name__)

from bridge.common.version import __version__ as __version__
from bridge.errors import (
    BadRequest,
    BridgeError,
    CapacityExceeded,
    ChannelClosed,
    FallbackWarning,
    HandleNotFound,
    InvalidKind,
    LockLost,
    NotAuthorized,
    RequestFailed,
    StorageError,
    TooLarge,
    UnsupportedType,
    WorkerUnavailable,
    ZeroCopyUnavailable,
)
from bridge.ref import Ref

if TYPE_CHECKING:
    from bridge import aio, recorder, telemetry
    from bridge.api import connect, serve, subscribe
    from bridge.client.cache import Cache
    from bridge.client.channel import Channel, Request
    from bridge.client.client import Client
    from bridge.client.view import View
    from bridge.codecs.converters.record_map import RecordMap
    from bridge.codecs.converters.records import Records
    from bridge.codecs.copies.footprint import Footprint
    from bridge.codecs.registry import register
    from bridge.memoizing.decorator import memoize
    from bridge.memoizing.files import load_file
    from bridge.supervisor.launch import Worker
    from bridge.telemetry.events import Event
    from bridge.telemetry.subscriber import Subscriber
    from bridge.wire.messages import Stats

__all__ = [
    "BadRequest",
    "BridgeError",
    "Cache",
    "CapacityExceeded",
    "Channel",
    "ChannelClosed",
    "Client",
    "Event",
    "FallbackWarning",
    "Footprint",
    "HandleNotFound",
    "InvalidKind",
    "LockLost",
    "NotAuthorized",
    "RecordMap",
    "Records",
    "Ref",
    "Request",
    "RequestFailed",
    "Stats",
    "StorageError",
    "Subscriber",
    "TooLarge",
    "UnsupportedType",
    "View",
    "Worker",
    "WorkerUnavailable",
    "ZeroCopyUnavailable",
    "aio",
    "connect",
    "load_file",
    "memoize",
    "recorder",
    "register",
    "serve",
    "subscribe",
    "telemetry",
]

# Loaded on first use, so that the worker process never imports NumPy.
_LAZY = {
    "connect": "api",
    "serve": "api",
    "subscribe": "api",
    "Cache": "client.cache",
    "Channel": "client.channel",
    "Request": "client.channel",
    "Client": "client.client",
    "View": "client.view",
    "Records": "codecs.converters.records",
    "RecordMap": "codecs.converters.record_map",
    "Footprint": "codecs.copies.footprint",
    "load_file": "memoizing.files",
    "memoize": "memoizing.decorator",
    "register": "codecs.registry",
    "Worker": "supervisor.launch",
    "Event": "telemetry.events",
    "Subscriber": "telemetry.subscriber",
    "Stats": "wire.messages",
}


def _load(name: str) -> Any:
    if name in ("aio", "recorder", "telemetry"):
        return import_module(f"bridge.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module 'bridge' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"bridge.{_LAZY[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # so that type checkers still report a misspelt name
    __getattr__ = _load
