import multiprocessing
from functools import partial

import pytest

import bridge
from bridge.integrations.torch import share_dataset


@pytest.fixture(autouse=True)
def _preloaded():
    """So that a worker need not import PyTorch, unless the fork server is running already."""
    multiprocessing.set_forkserver_preload(["bridge.integrations.torch", "pandas", "pytest"])
    yield
    multiprocessing.set_forkserver_preload(["__main__"])


@pytest.fixture
def share(worker):
    return partial(share_dataset, endpoint=worker.endpoint)


@pytest.fixture(params=["fork", "forkserver"])
def start_method(request):
    return request.param


@pytest.fixture(autouse=True)
def _fallbacks_are_errors(recwarn):
    yield
    assert [str(own.message) for own in recwarn if own.category is bridge.FallbackWarning] == []
