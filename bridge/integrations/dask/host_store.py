"""One process's use of its host's bridge. Nothing here knows Dask.

Each process that holds a value has a handle of its own on the host's one copy, labelled with the
value's key. Such a handle ends with its process, so the copy is freed however the last one goes.
"""

import fcntl
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from bridge._native import ExportOptions
from bridge.client.client import Client
from bridge.client.lowlevel import LowLevel
from bridge.common.config import Settings
from bridge.common.endpoint import Endpoint, Remote
from bridge.common.keys import Keys
from bridge.errors import HandleNotFound, NotAuthorized, WorkerUnavailable
from bridge.supervisor import launch
from bridge.wire.export_options import make_options

T = TypeVar("T")

_IDLE_EXIT_S = 3.0


class Source(NamedTuple):
    url: str  # of a bridge, for remote clients
    ref_id: str  # which may have closed while another on that host has not


class RetainedRef:
    """This process's handle, which closes when this is dropped."""

    def __init__(self, client: Client, source: Source) -> None:
        self.client, self.source = client, source
        weakref.finalize(self, LowLevel(client).discard, source.ref_id).atexit = False


class Cluster(NamedTuple):
    """What its hosts need to reach each other."""

    id: str
    keys: Keys
    timeout_s: float | None

    def dial(self, url: str) -> Client:
        return Client(Remote.parse(url, "endpoint", self.keys), Settings(timeout_s=self.timeout_s))

    def read(self, key: str, sources: tuple[Source, ...], read: Callable[[Client, str], T]) -> T:
        """Call `read(client, ref_id)` on each source's bridge, until one has the value."""
        causes = []
        for url, ref_id in sources:
            try:
                with self.dial(url) as client:
                    for candidate in _ids(LowLevel(client), key, [ref_id]):
                        with suppress(HandleNotFound):
                            return read(client, candidate)
                causes.append(f"the bridge at {url} has released it")
            except (WorkerUnavailable, NotAuthorized) as error:
                causes.append(str(error))
        raise WorkerUnavailable(
            f"a shared value is lost with the hosts that held it ({'; '.join(causes)}); keep its "
            "future for as long as it is used, and compute or broadcast it again"
        )


def export(client: Client, url: str, key: str, value: Any) -> RetainedRef:
    """Always as a tree, which is in host memory whatever it holds."""
    return RetainedRef(client, Source(url, LowLevel(client).export((value,), _options(key))))


class HostStore:
    def __init__(self, cluster: Cluster, endpoint: Endpoint, settings: Settings) -> None:
        """The settings are for the bridge, which is started if it is not running."""
        self.cluster, self.endpoint = cluster, endpoint
        self._settings = settings
        self._lock = threading.Lock()
        self._held: weakref.WeakValueDictionary[str, RetainedRef] = weakref.WeakValueDictionary()
        self._client, self.url = self._connect()

    def put(self, key: str, value: Any) -> RetainedRef:
        retained = self._held[key] = export(self._live(), self.url, key, value)
        return retained

    def hold(self, key: str, sources: tuple[Source, ...]) -> RetainedRef:
        """Fetches the value unless a process on this host has it."""
        client = self._live()
        if retained := self._held.get(key):
            return retained
        here, options = LowLevel(client), _options(key)
        with _alone(f"{self.endpoint.path}.{key}"):
            if retained := self._held.get(key):
                return retained
            known = _ids(here, key, [source.ref_id for source in sources])
            ref_id = next(filter(None, (here.retain(other, options) for other in known)), None)
            ref_id = ref_id or self.cluster.read(
                key, sources, lambda remote, other: here.copy_tree(LowLevel(remote), other, options)
            )
            retained = self._held[key] = RetainedRef(client, Source(self.url, ref_id))
        return retained

    def close(self) -> None:
        """The bridge exits by itself once its last process has gone."""
        with suppress(WorkerUnavailable):
            if self._client.stats().clients == 1:
                Path(self._key_path).unlink(missing_ok=True)
        self._client.disconnect()

    @property
    def _key_path(self) -> str:
        return f"{self.endpoint.path}.key"

    def _live(self) -> Client:
        with self._lock:
            try:
                LowLevel(self._client).require_worker()
            except WorkerUnavailable:
                if LowLevel(self._client).is_disconnected:
                    raise
                self._held.clear()
                self._client, self.url = self._connect()
            return self._client

    def _connect(self) -> tuple[Client, str]:
        keys, folder = self.cluster.keys, os.path.dirname(self.endpoint.path)
        # The bridge reads its secret once, as it starts, and the public key for each connection.
        with tempfile.NamedTemporaryFile(dir=folder) as secret:
            secret.write(b'secret-key = "%s"' % keys.secret)
            secret.flush()
            own = {"secret_key": secret.name, "authorized_keys": self._key_path}
            settings = replace(self._settings, idle_exit_s=_IDLE_EXIT_S, **own)
            for is_last in (False, True):
                self._publish_key(folder)
                launch.ensure(self.endpoint, settings, os.environ)
                try:
                    client = Client(self.endpoint, Settings(timeout_s=self.cluster.timeout_s))
                    break
                except WorkerUnavailable:  # it was just leaving
                    if is_last:
                        raise
        self._publish_key(folder)  # the last process may have removed it meanwhile
        return client, LowLevel(client).listen or ""

    def _publish_key(self, folder: str) -> None:
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as public:
            public.write(self.cluster.keys.public)
        os.replace(public.name, self._key_path)


def _options(key: str) -> ExportOptions:
    return make_options(f"dask {key}", transient=True)


def _ids(client: LowLevel, key: str, likely: list[str]) -> Iterator[str]:
    yield from likely
    owner = _options(key).owner
    yield from (entry.ref.ref for entry in client.entries() if entry.ref.owner == owner)


@contextmanager
def _alone(path: str) -> Iterator[None]:
    """Among threads and processes. A death frees the lock."""
    while True:
        with open(path, "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not os.fstat(lock.fileno()).st_nlink:  # its last holder has removed it
                continue
            try:
                yield
            finally:
                os.unlink(path)
                fcntl.flock(lock, fcntl.LOCK_UN)  # closing would leave it with a forked child
            return
