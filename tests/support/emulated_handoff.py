"""Hands values from one emulated process to another. The arguments start an emulated Python."""

import platform
import subprocess
import sys
import tempfile

import numpy as np
import pyarrow as pa

import bridge

READER = """
import sys, bridge
client = bridge.connect(sys.argv[1])
value = client.get("value")
client.channel("sums").send([int(value["x"].sum()), value["rows"].num_rows])
assert client.put(value["x"]).route == "shared"
"""

assert platform.machine() == "aarch64"
with tempfile.TemporaryDirectory(dir="/tmp") as folder:
    python, endpoint = sys.argv[1:], f"{folder}/worker"
    serve = [*python, "-m", "bridge", "serve", "--endpoint", endpoint, "--capacity", "256MiB"]
    with subprocess.Popen(serve) as service:
        try:
            client = bridge.connect(endpoint, wait_s=120, timeout_s=120)
            x, sums = np.arange(2 << 20), client.channel("sums")
            ref = client.put({"x": x, "rows": pa.table({"a": ["b", "c"]})}, name="value")
            subprocess.run([*python, "-c", READER, endpoint], check=True)
            assert (ref.route, sums.receive()) == ("staged", [int(x.sum()), 2])
        finally:
            service.terminate()
