from concurrent.futures import ThreadPoolExecutor

import pytest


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
