import ast
import contextlib
import os
import re
import resource
import subprocess
import sys
import textwrap
import time
import traceback
from pathlib import Path

import numpy as np
import psutil

from bridge.endpoint import Endpoint
from bridge.wire import messages
from bridge.wire.transport import Transport

ROOT = Path(__file__).parent.parent
MiB = 1 << 20

_PEER = """
import ast, os, sys, threading, time, warnings
import numpy as np
import bridge
warnings.simplefilter("ignore", bridge.FallbackWarning)
warnings.filterwarnings("ignore", ".*fork")
for line in sys.stdin:
    code = ast.parse(ast.literal_eval(line))
    last = code.body.pop().value if isinstance(code.body[-1], ast.Expr) else ast.Constant(None)
    exec(compile(code, "<test>", "exec"))
    last = ast.fix_missing_locations(ast.Expression(last))
    print(repr(eval(compile(last, "<test>", "eval"))), flush=True)
"""


class Peer:
    """A Python process that runs the test's code, and returns the last expression's value."""

    def __init__(self, **options):
        self.process = subprocess.Popen(
            [sys.executable, "-c", _PEER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            **options,
        )
        self.pid = self.process.pid

    def send(self, code):
        print(repr(textwrap.dedent(code)), file=self.process.stdin, flush=True)

    def receive(self):
        line = self.process.stdout.readline()
        assert line, f"the peer exited with {self.process.wait()}"
        return ast.literal_eval(line)

    def __call__(self, code):
        self.send(code)
        return self.receive()

    def exit(self):
        self.process.stdin.close()
        assert self.process.wait(30) == 0

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.process.stdin.close()
        self.process.stdout.close()


def python(code, *arguments, **options):
    command = [sys.executable, *arguments, "-c", textwrap.dedent(code)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


BRIDGE = [sys.executable, "-m", "bridge"]


def cli(*arguments, **options):
    return subprocess.run(
        [*BRIDGE, *arguments], capture_output=True, text=True, timeout=120, **options
    )


def small_files(size_bytes):
    """`Popen`'s options for a process whose disk is as good as full."""
    return {
        "preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, size_bytes)),
        "env": os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},  # or Python would cache torn files
    }


def snippets(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def eventually(condition, timeout_s=20):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def ask_worker(worker, request, result_type):
    with Transport(Endpoint.parse(worker.endpoint), 60) as transport:
        return transport.call(request, result_type)


def groups_of(worker, name):
    listing = ask_worker(worker, messages.ListChannels(), messages.ChannelListing)
    return {
        g.name: g for channel in listing.channels if channel.name == name for g in channel.groups
    }


def mappings(pid, label):
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return [range(*(int(n, 16) for n in x.split()[0].split("-"))) for x in lines if label in x]


def _asleep_on_a_table(pid):
    """How many of its threads are in a system call on a word of a table, which is a futex wait."""
    tables, count = mappings(pid, "bridge-control"), 0
    for path in Path(f"/proc/{pid}/task").glob("*/syscall"):
        with contextlib.suppress(OSError, IndexError):  # it has ended, or is running
            word = int(path.read_text().split()[1], 16)
            count += any(word in table for table in tables)
    return count


def await_waiters(worker, count=1, *peers):
    """Until that many calls wait: in the worker, or on the table in this process or the peers."""

    def waiting():
        in_worker = ask_worker(worker, messages.GetActivity(0), messages.Activity).waiting
        return in_worker + sum(map(_asleep_on_a_table, [peer.pid for peer in peers] or ["self"]))

    eventually(lambda: waiting() == count, 60)


def await_call(name):
    """Until another thread of this process is inside a function of that name."""

    def names():
        stacks = map(traceback.walk_stack, sys._current_frames().values())
        return {frame.f_code.co_qualname for stack in stacks for frame, _ in stack}

    eventually(lambda: name in names())


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def suspend(pid):
    process = psutil.Process(pid)
    process.suspend()
    eventually(lambda: process.status() == psutil.STATUS_STOPPED)
    return process


def kill(pid):
    """Returns once all its threads have gone, and with them its sockets."""
    process = psutil.Process(pid)
    process.kill()

    def gone():
        try:
            return not is_running(pid) and process.num_threads() <= 1
        except psutil.NoSuchProcess:
            return True

    eventually(gone)


def crash(worker):
    kill(pid := worker.pid)
    eventually(lambda: worker.pid != pid)


def kill_service(worker):
    """Its supervisor too, so that it is not restarted."""
    pid = worker if isinstance(worker, int) else worker.pid
    kill(psutil.Process(pid).ppid())
    eventually(lambda: not is_running(pid))
    with contextlib.suppress(psutil.NoSuchProcess):
        kill(pid)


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
