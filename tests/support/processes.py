"""Starts, pauses and kills real processes."""

import ast
import contextlib
import os
import resource
import signal
import subprocess
import sys
import textwrap

import psutil

from tests.support.common import eventually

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


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


class Fatal:
    """It kills the process that pickles it."""

    def __reduce__(self):
        die()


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
