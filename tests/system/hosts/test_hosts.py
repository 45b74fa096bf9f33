"""Runs `scenarios.py` in a network namespace of its own."""

import subprocess
import sys

import pytest

from benchmarks import isolated
from tests.support.common import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("data", ["encrypted", "plain"])
def test_a_scheduler_and_four_hosts(data):
    if not (prefix := isolated.prefix()):
        pytest.skip("this system allows no network namespace")
    switch = "ip link add switch type bridge && ip link add one type veth peer name two"
    shaping = "tc qdisc add dev one root tbf rate 1mbit burst 1mb latency 1ms"
    allowed = f"{switch} && {shaping} && unshare --pid --fork --mount-proc true"
    if subprocess.run([*prefix, "sh", "-c", allowed], capture_output=True).returncode:
        pytest.skip("this system allows no virtual switch, traffic shaping or process namespace")
    scenarios = ["tests/system/hosts/scenarios.py", "-k", data, "-x", "-p", "no:cacheprovider"]
    command = [*prefix, sys.executable, "-m", "pytest", "--tb=short", *scenarios]
    result = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    assert result.returncode == 0, result.stdout
