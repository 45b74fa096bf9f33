"""What the hosts of one cluster need to reach each other."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from bridge._native import ExportOptions
from bridge.client.client import Client
from bridge.client.lowlevel import LowLevel
from bridge.common.config import Settings
from bridge.common.endpoint import Address, Remote
from bridge.common.keys import Keys
from bridge.errors import WorkerTimeout
from bridge.wire.export_options import make_options
from bridge.wire.transport import GRACE_S, LEAST_WAIT_S

_MOST_PATIENCE_S = 10.0


class Source(NamedTuple):
    url: str  # of a host's bridge, for remote clients
    ref_id: str  # which may have closed while another on that host has not
    plain_url: str = ""  # where that host serves data unencrypted, if it does


class Cluster(NamedTuple):
    id: str
    keys: Keys
    timeout_s: float | None
    may_pickle: bool = False

    @property
    def silence_limit_s(self) -> float:
        """How long a fetch may hear nothing, from all of the hosts that it tries together."""
        return math.inf if self.timeout_s is None else max(self.timeout_s, 2 * LEAST_WAIT_S)

    @property
    def patience_s(self) -> float:
        """How long it waits for one host before it tries another."""
        return min(max(self.silence_limit_s / 3, LEAST_WAIT_S), _MOST_PATIENCE_S)

    def remote(self, url: str) -> Remote:
        return Remote.parse(url, "endpoint", self.keys)

    def connect(self, address: Address, timeout_s: float | None) -> Client:
        client = Client(address, Settings(timeout_s=timeout_s, pickle=self.may_pickle))
        if self.may_pickle:
            LowLevel(client).trust_peers()
        return client

    @contextmanager
    def dial(self, url: str, patience_s: float) -> Iterator[Client]:
        with self.connect(self.remote(url), patience_s - GRACE_S) as client:
            try:
                yield client
            except WorkerTimeout:
                LowLevel(client).hang_up()
                raise


def options_for(key: str) -> ExportOptions:
    """For a handle that ends with its process. `bridge ls` shows the key as its owner."""
    return make_options(f"dask {key}", transient=True)
