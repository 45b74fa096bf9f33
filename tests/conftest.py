import fcntl
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import pytest
from hypothesis import settings

import bridge
from tests.support.clock import Clock
from tests.support.common import ROOT, eventually
from tests.support.find_gpu import why_none_has_one
from tests.support.processes import BRIDGE, Peer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# How a client is connected: attached to the arena, or by plain ZeroMQ requests alone.
MODES = {"attached": {}, "plain": {"enabled": False}}


# The everyday suite does not even import these, since it may lack their packages.
NOT_EVERYDAY = (
    "model",
    "stress",
    "system/languages",
    "system/test_benchmark.py",
    "system/test_examples.py",
    "system/test_loading_once.py",
    "system/training",
    "unit/gpu",
)


def pytest_addoption(parser):
    parser.addoption("--everyday", action="store_true", help="leave out the slow tests")
    parser.addoption("--attached-only", action="store_true", help="leave out the plain mode")


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and so would the commands that the tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    is_first = not hasattr(config, "workerinput")
    if config.option.markexpr == "gpu" and is_first and (reason := why_none_has_one()):
        raise pytest.UsageError(reason)
    if config.option.everyday:
        config.option.markexpr = f"not slow and ({config.option.markexpr or 'not slow'})"
        config.option.ignore = [ROOT / "tests" / name for name in NOT_EVERYDAY] + (
            config.option.ignore or []
        )


def pytest_collection_modifyitems(config, items):
    def is_plain(item):
        return hasattr(item, "callspec") and item.callspec.params.get("mode") == "plain"

    if config.option.attached_only:
        items[:] = [item for item in items if not is_plain(item)]
    if config.option.markexpr != "release":
        items[:] = [item for item in items if not item.get_closest_marker("release")]


@pytest.fixture(autouse=True, scope="session")
def _isolated_environment():
    """Keeps the tests away from the user's settings and default worker."""
    directory = tempfile.mkdtemp(dir="/tmp")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("BRIDGE_")]:
            patch.delenv(name)
        patch.setenv("BRIDGE_RUNTIME_DIR", directory)
        patch.setenv("OPENBLAS_NUM_THREADS", "1")  # the others would spin as each process starts
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        yield
    for lock in Path(directory).glob("*/d-*.lock"):  # a Dask host's bridge lingers for a moment
        eventually(partial(_is_unlocked, lock))
    shutil.rmtree(directory)


def _is_unlocked(path):
    with suppress(FileNotFoundError), open(path) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def short_dir(stack):
    """pytest's own directories can be too long for a socket."""
    return stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))


@pytest.fixture
def serve(stack):
    def start(endpoint=None, **settings):
        return stack.enter_context(bridge.serve(endpoint, **{"capacity": "256MiB", **settings}))

    return start


@pytest.fixture
def worker(serve):
    return serve(lease_s=1)


@pytest.fixture(params=MODES)
def mode(request):
    return request.param


@pytest.fixture
def connect(stack, mode):
    """Connects in each of the modes in turn."""
    return lambda worker, **settings: stack.enter_context(
        bridge.connect(worker.endpoint, **MODES[mode], **settings)
    )


@pytest.fixture
def client(connect, worker):
    return connect(worker)


@pytest.fixture
def attached(stack, worker):
    return stack.enter_context(bridge.connect(worker.endpoint))


@pytest.fixture
def peer(stack):
    """Starts another process, with a `client` of its own."""

    def start(worker, mode="attached", **settings):
        process = stack.enter_context(Peer())
        process(f"client = bridge.connect({worker.endpoint!r}, **{MODES[mode] | settings})")
        return process

    return start


@pytest.fixture
def command(stack):
    """Starts one, and waits for its first line."""

    def start(*arguments, **options):
        process = stack.enter_context(
            subprocess.Popen([*BRIDGE, *arguments], stderr=subprocess.PIPE, text=True, **options)
        )
        stack.callback(process.kill)
        process.greeting = process.stderr.readline()
        return process

    return start


@pytest.fixture(scope="module")
def module_worker():
    with bridge.serve(capacity="1GiB") as worker:
        yield worker


@pytest.fixture
def any_client(connect, module_worker):
    """For tests that need no worker to themselves."""
    return connect(module_worker)


@pytest.fixture(scope="session")
def builds(tmp_path_factory):
    """A folder that all of pytest's processes share."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture
def clock(tmp_path, monkeypatch):
    return Clock(tmp_path / "clock", monkeypatch)
