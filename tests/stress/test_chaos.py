import subprocess
import sys

from tests.support.common import ROOT


def test_a_short_chaos_run():
    command = [sys.executable, "-m", "tests.stress.chaos", "--faults", "150"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    assert "the worker killed" in result.stdout
