"""Looks at what a worker and its clients are doing."""

import contextlib
import gc
import os
import sys
import traceback
from pathlib import Path

import numpy as np

from bridge import _native
from bridge.common.endpoint import Endpoint
from bridge.wire import messages
from bridge.wire.transport import Transport
from tests.support.common import MiB, eventually


def ask_worker(worker, request, result_type):
    with Transport(Endpoint.parse(worker.endpoint), 60) as transport:
        return transport.ask(request, result_type)


def groups_of(worker, name):
    listing = ask_worker(worker, messages.ListChannels(), messages.ChannelListing)
    return {
        g.name: g for channel in listing.channels if channel.name == name for g in channel.groups
    }


def mappings(pid, label):
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return [range(*(int(n, 16) for n in x.split()[0].split("-"))) for x in lines if label in x]


def resident_bytes(pid, label="bridge-arena"):
    """Of a shared memory file that the process has open."""
    for path in Path(f"/proc/{pid}/fd").iterdir():
        if path.exists() and label in os.path.realpath(path):
            return path.stat().st_blocks * 512
    raise AssertionError(f"the process has no {label}")


def _asleep_on_a_table(pid):
    """How many of its threads are in a system call on a word of a table, which is a futex wait."""
    tables, count = mappings(pid, "bridge-control"), 0
    for path in Path(f"/proc/{pid}/task").glob("*/syscall"):
        with contextlib.suppress(OSError, IndexError):  # it has ended, or is running
            word = int(path.read_text().split()[1], 16)
            count += any(word in table for table in tables)
    return count


def waiting_in(worker):
    return ask_worker(worker, messages.GetActivity(0), messages.Activity).waiting


def await_waiters(worker, count=1, *peers):
    """Until that many calls wait: in the worker, or on the table in this process or the peers."""

    def waiting():
        in_worker = waiting_in(worker)
        return in_worker + sum(map(_asleep_on_a_table, [peer.pid for peer in peers] or ["self"]))

    eventually(lambda: waiting() == count, 60)


def await_call(name):
    """Until another thread of this process is inside a function of that name."""

    def names():
        stacks = map(traceback.walk_stack, sys._current_frames().values())
        return {frame.f_code.co_qualname for stack in stacks for frame, _ in stack}

    eventually(lambda: name in names())


def address(array):
    return array.__array_interface__["data"][0]


def in_arena(pointer):
    """Whether the address lies in one of this process's mappings of an arena."""
    return any(pointer in mapping for mapping in mappings("self", "bridge-arena"))


def churn(client, size_bytes=MiB):
    """Overwrites whatever blocks have been freed."""
    client.stats()
    refs = [client.to_dlpack(np.full(size_bytes, 0xEE, np.uint8)) for _ in range(4)]
    for ref in refs:
        client.close(ref)


def is_empty(client):
    stats = client.stats()
    return (stats.handles, stats.used_bytes) == (0, 0)


def private_bytes():
    """This process's memory that is no file's, once the allocator has given back what it can."""
    gc.collect()
    _native.trim_heap()
    rollup = Path("/proc/self/smaps_rollup").read_text()
    return int(rollup.partition("Anonymous:")[2].split()[0]) << 10
