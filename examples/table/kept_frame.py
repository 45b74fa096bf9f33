"""Run it twice: the second interpreter gets the first one's DataFrame, with no copy.

It stays until `bridge close readings`.
"""

import numpy as np
import pandas as pd
import pyarrow as pa

import bridge

client = bridge.connect()
try:
    table = client.get("readings", framework="pyarrow")
except bridge.HandleNotFound:
    rows = np.arange(10_000_000)
    ref = client.put(pd.DataFrame({"sensor": rows % 100, "value": rows / 2}), name="readings")
    print(f"kept {ref.bytes >> 20} MiB")
else:
    frame = table.to_pandas(types_mapper=pd.ArrowDtype)  # NumPy's dtypes would need a copy
    print(f"{len(frame):,} rows, for {pa.total_allocated_bytes() >> 20} MiB of new memory")
