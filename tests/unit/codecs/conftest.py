import pytest

import bridge


@pytest.fixture
def pickling(stack, worker):
    return stack.enter_context(bridge.connect(worker.endpoint, pickle=True))
