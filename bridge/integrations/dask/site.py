"""One process's use of its host's bridge. Nothing here knows Dask.

Each process that holds a value has a handle of its own on the host's one block, labelled with the
value's key. Such a handle ends with its process, so the block is freed however the last one goes.
"""

import fcntl
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from bridge import launch
from bridge._native import Region
from bridge.client.client import Client, connection_of
from bridge.client.connection import Connection
from bridge.client.direct import Direct
from bridge.client.exports import export_value
from bridge.client.values import Getter
from bridge.config import Settings
from bridge.descriptor import Labels, Layout, decode_layout, make_labels
from bridge.endpoint import Endpoint, Remote
from bridge.errors import HandleNotFound, NotAuthorized, WorkerUnavailable
from bridge.keys import Keys
from bridge.wire import messages as m
from bridge.wire.transport import all_entries

T = TypeVar("T")

_IDLE_EXIT_S = 3.0


class Source(NamedTuple):
    url: str  # of a bridge, for remote clients
    ref_id: str  # which may have closed while another on that host has not


class Holding:
    """This process's handle, which closes when this is dropped."""

    def __init__(self, client: Client, source: Source) -> None:
        self.client, self.source = client, source
        weakref.finalize(self, connection_of(client).discard, source.ref_id).atexit = False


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
                    for candidate in _ids(connection_of(client), key, [ref_id]):
                        with suppress(HandleNotFound):
                            return read(client, candidate)
                causes.append(f"the bridge at {url} has released it")
            except (WorkerUnavailable, NotAuthorized) as error:
                causes.append(str(error))
        raise WorkerUnavailable(
            f"a shared value is lost with the hosts that held it ({'; '.join(causes)}); keep its "
            "future for as long as it is used, and compute or broadcast it again"
        )


def export(client: Client, url: str, key: str, value: Any) -> Holding:
    """Always as a tree, which is one block of host memory whatever it holds."""
    connection = connection_of(client)
    ref = connection.exporting(partial(export_value, connection, (value,), lambda _: _labels(key)))
    return Holding(client, Source(url, ref.ref))


class Site:
    def __init__(self, cluster: Cluster, endpoint: Endpoint, settings: Settings) -> None:
        """The settings are for the bridge, which is started if it is not running."""
        self.cluster, self.endpoint = cluster, endpoint
        self._settings = settings
        self._lock = threading.Lock()
        self._held: weakref.WeakValueDictionary[str, Holding] = weakref.WeakValueDictionary()
        self._client, self.url = self._connect()

    def put(self, key: str, value: Any) -> Holding:
        holding = self._held[key] = export(self._live(), self.url, key, value)
        return holding

    def hold(self, key: str, sources: tuple[Source, ...]) -> Holding:
        """Fetches the value unless a process on this host has it."""
        client = self._live()
        if holding := self._held.get(key):
            return holding
        connection = connection_of(client)
        with _alone(f"{self.endpoint.path}.{key}"):
            if holding := self._held.get(key):
                return holding
            found = _find(connection, key, sources) or self.cluster.read(
                key, sources, partial(_fetch, connection)
            )
            direct, trace = _direct(connection), connection.trace("export")
            handle = connection.exporting(
                partial(
                    direct.seal, direct.attachment.seal, found[:1], found[1], _labels(key), trace
                )
            )
            source = Source(self.url, connection.ids.format(handle))
            holding = self._held[key] = Holding(client, source)
        return holding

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
            connection_of(self._client).transport.check_open()
            try:
                direct = _direct(connection_of(self._client))
                direct.run(direct.attachment.require_worker)
            except WorkerUnavailable:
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
        return client, connection_of(client).transport.call(m.Hello(), m.Welcome).listen or ""

    def _publish_key(self, folder: str) -> None:
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as public:
            public.write(self.cluster.keys.public)
        os.replace(public.name, self._key_path)


def _labels(key: str) -> Labels:
    return make_labels(f"dask {key}", None, None, None, transient=True)


def _direct(connection: Connection) -> Direct:
    if connection.direct is None:
        raise WorkerUnavailable("this process could not attach to its host's bridge")
    return connection.direct


def _ids(connection: Connection, key: str, likely: list[str]) -> Iterator[str]:
    yield from likely
    owner = _labels(key).details.owner
    yield from (e.ref.ref for e in all_entries(connection.transport) if e.ref.owner == owner)


def _find(
    connection: Connection, key: str, sources: tuple[Source, ...]
) -> tuple[Region, Layout] | None:
    direct = _direct(connection)
    for ref_id in _ids(connection, key, [source.ref_id for source in sources]):
        opened = direct.run(direct.attachment.open, connection.ids.parse(ref_id))
        if opened and isinstance(opened[0], Region):
            return opened[0], replace(decode_layout(opened[1]), route="shared")
    return None


def _fetch(here: Connection, remote: Client, ref_id: str) -> tuple[Region, Layout]:
    """Copies it straight into this host's arena, and checks it once for all its readers."""
    there = connection_of(remote)

    def allocate(size_bytes: int) -> Region:
        block = here.exporting(partial(_direct(here).borrow, "tree", size_bytes, True))
        if block.is_cold:
            block.populate()
        return block

    trace = there.trace("import")
    _, region, layout, details = there.inline.fetch(
        m.Import(ref_id, "tree"), trace, "not_attached", allocate
    )
    unchecked = replace(layout, route="inline")
    Getter(here, ("numpy", "pyarrow"))(region.as_read_only(), unchecked, details, trace)
    return region, replace(layout, route="staged")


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
