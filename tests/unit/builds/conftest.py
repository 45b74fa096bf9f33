import logging
from functools import partial

import pytest

import bridge


@pytest.fixture
def once(attached):
    """`memoize`, on the test's own worker."""
    return partial(bridge.memoize, client=attached)


@pytest.fixture
def reasons(caplog):
    """Gives the reasons for this process's builds since it was last called."""
    caplog.set_level(logging.INFO, "bridge")

    def since():
        lines = [line for line in caplog.messages if line.startswith("Building ")]
        caplog.clear()
        return [line.partition(": ")[2] for line in lines]

    return since
