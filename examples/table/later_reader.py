"""A producer exports a table and exits. Its ref, as JSON, is enough to read the table later."""

import json
import subprocess
import sys

import pyarrow as pa

import bridge


def produce(endpoint: str) -> None:
    table = pa.table({"city": ["Oslo", "Lima"], "rain_mm": [763, 16]})
    print(json.dumps(bridge.connect(endpoint).to_arrow(table).to_map()))


def consume() -> None:
    with bridge.serve() as worker:
        ref = json.loads(subprocess.check_output([sys.executable, __file__, worker.endpoint]))
        with bridge.connect(worker.endpoint) as client:
            print(client.from_arrow(ref, take=True).to_pydict())


if __name__ == "__main__":
    produce(sys.argv[1]) if sys.argv[1:] else consume()
