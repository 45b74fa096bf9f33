"""Runs `scenarios.py` in a network namespace of its own."""

import subprocess
import sys

import pytest

from benchmarks import hosts, isolated
from tests.support.common import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["TestFixed", "TestChanging"])
def test_a_scheduler_and_four_hosts(kind):
    if reason := hosts.why_not():
        pytest.skip(reason)
    scenarios = [f"tests/system/hosts/scenarios.py::{kind}", "-x", "-p", "no:cacheprovider"]
    command = [*isolated.prefix(), sys.executable, "-m", "pytest", "--tb=short", *scenarios]
    result = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    assert result.returncode == 0, result.stdout
