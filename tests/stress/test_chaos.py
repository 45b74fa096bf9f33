import subprocess
import sys

import pytest

from tests.support.common import ROOT


@pytest.mark.parametrize("run", ["chaos --faults 150", "chaos_claims --kills 80"])
def test_a_short_chaos_run(run):
    command = [sys.executable, "-m", *f"tests.stress.{run}".split()]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    assert "the worker killed" in result.stdout
