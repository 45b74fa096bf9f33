import subprocess

import pytest

from tests.support.processes import BRIDGE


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
