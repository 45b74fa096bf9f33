"""Starts a host's bridge if it is not running, and keeps one process connected to it."""

import os
import shutil
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from bridge.client.client import Client
from bridge.client.lowlevel import LowLevel
from bridge.common.config import Settings
from bridge.common.endpoint import Endpoint
from bridge.errors import WorkerUnavailable
from bridge.integrations.dask.cluster import Cluster
from bridge.supervisor import launch

_IDLE_EXIT_S = 3.0


class HostBridge:
    def __init__(self, cluster: Cluster, endpoint: Endpoint, settings: Settings) -> None:
        """The settings are for the bridge. Any `data_dir` in them is for it alone."""
        self.cluster, self.endpoint = cluster, endpoint
        self._settings = settings
        self._lock = threading.Lock()
        self._client, self.url = self._connect()

    def live(self) -> Client:
        """It is a new client if the bridge had to be started again."""
        with self._lock:
            try:
                LowLevel(self._client).require_worker()
            except WorkerUnavailable:
                if LowLevel(self._client).is_disconnected:
                    raise
                self._client, self.url = self._connect()
            return self._client

    def close(self) -> None:
        """The bridge exits by itself once its last process has gone."""
        with suppress(WorkerUnavailable):
            if self._client.stats().clients == 1:
                Path(self._key_path).unlink(missing_ok=True)
                if data_dir := self._settings.data_dir:
                    shutil.rmtree(data_dir, ignore_errors=True)
        self._client.disconnect()

    @property
    def _key_path(self) -> str:
        return f"{self.endpoint.path}.key"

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
                    client = self.cluster.connect(self.endpoint, self.cluster.timeout_s)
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
