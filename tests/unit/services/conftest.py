import warnings

import pytest

import bridge


@pytest.fixture(autouse=True)
def _no_unexpected_fallbacks():
    with warnings.catch_warnings(action="error", category=bridge.FallbackWarning):
        yield


@pytest.fixture
def own(stack, module_worker):
    """An attached client that allows pickles."""
    return stack.enter_context(bridge.connect(module_worker.endpoint, pickle=True))


@pytest.fixture
def strict(stack, module_worker):
    return stack.enter_context(bridge.connect(module_worker.endpoint, pickle=True, strict=True))
