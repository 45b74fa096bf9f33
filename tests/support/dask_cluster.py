"""A real Dask cluster of processes, in which each two workers count as one host."""

import gc
import os
from unittest.mock import patch

import numpy as np
import pyarrow as pa
from distributed import Client, LocalCluster

import bridge
from bridge.integrations import dask as bd
from bridge.integrations.dask.member import members
from tests.support.common import MiB, eventually
from tests.support.observe import address, in_arena

MODEL = {"w": np.arange(MiB), "rows": pa.table({"a": ["x", "y"]})}
SIZE = MODEL["w"].nbytes
TOTAL = int(MODEL["w"].sum())
LOCAL = {"threads_per_worker": 1, "dashboard_address": "127.0.0.1:0", "host": "127.0.0.1"}


def make():
    return bd.put(MODEL)


def read(shared):
    model = shared.get()
    assert in_arena(address(model["w"])) and model["rows"] == MODEL["rows"]
    return int(model["w"].sum())


def finish(*futures):
    """Waits for them, and leaves their results where they are."""
    assert not any(future.exception(60) for future in futures)


def endpoint_of(dask_worker):
    return members[dask_worker].host.endpoint


def waiters(dask_scheduler):
    """How many tasks wait for a turn to build."""
    return sum(dask_scheduler.extensions["semaphores"].metrics["pending"].values())


class Rig:
    def __init__(self, stack, count=4, **options):
        stack.enter_context(patch.dict(os.environ))  # which a nanny changes
        cluster = stack.enter_context(LocalCluster(n_workers=count, **LOCAL | options))
        self.client = stack.enter_context(Client(cluster, set_as_default=False))
        self.count = count

    def register(self, **options):
        options = {"capacity": "256MiB", "timeout_s": 20} | options
        self.client.register_plugin(bd.BridgePlugin(host=lambda own: own.name // 2, **options))
        found = self.run(endpoint_of)
        self.hosts = [*dict.fromkeys(found)]
        assert len(self.hosts) == (self.count + 1) // 2
        return self

    def run(self, function):
        """Its results, in the order of the workers' names."""
        names = self.client.run(lambda dask_worker: dask_worker.name)
        results = self.client.run(function)
        return [results[worker] for worker in sorted(results, key=names.get)]

    def address(self, name):
        return self.run(lambda dask_worker: dask_worker.address)[name]

    def pid(self, name):
        return self.run(os.getpid)[name]

    def on(self, name, function, *arguments, **options):
        return self.client.submit(function, *arguments, workers=[name], pure=False, **options)

    def everywhere(self, function, *arguments):
        futures = [self.on(name, function, *arguments) for name in range(self.count)]
        return self.client.gather(futures)

    def stats(self):
        found = []
        for host in self.hosts:
            with bridge.connect(host.url) as local:
                found.append(local.stats())
        return found

    def copies(self):
        """On each host."""
        return [round(stats.used_bytes / SIZE, 1) for stats in self.stats()]

    def sent(self):
        """How many copies the workers have sent, to anyone, since this was last called."""

        def take(dask_worker):
            log = dask_worker.transfer_outgoing_log
            return sum(log.pop()["compressed"] for _ in range(len(log)))

        eventually(
            lambda: not any(self.run(lambda dask_worker: dask_worker.transfer_outgoing_count))
        )
        return round(sum(self.run(take)) / SIZE, 1)

    def await_empty(self):
        gc.collect()
        eventually(lambda: not any(own.handles or own.used_bytes for own in self.stats()))
