from concurrent.futures import ThreadPoolExecutor

import pytest

from bridge.client import table_waits

NO_TIMER_S = 3600


@pytest.fixture(autouse=True)
def _no_timer(request, monkeypatch):
    """A sleeper looks again now and then, which would hide a wake-up that never came."""
    if not request.node.get_closest_marker("timer"):
        monkeypatch.setattr(table_waits, "RECHECK_S", NO_TIMER_S)


@pytest.fixture
def peer(peer):
    def start(*arguments, **settings):
        process = peer(*arguments, **settings)
        process(f"bridge.client.table_waits.RECHECK_S = {table_waits.RECHECK_S}")
        return process

    return start


@pytest.fixture
def worker(serve, request):
    """With a lease too long to be what notices a death."""
    return serve(lease_s=getattr(request, "param", 600))


@pytest.fixture(params=["attached", "plain"])
def other(request, worker, peer):
    """A second process. With `client`, that makes each pairing of the two modes."""
    return peer(worker, request.param)


@pytest.fixture
def pool():
    pool = ThreadPoolExecutor(8)
    yield pool
    pool.shutdown(wait=False)
