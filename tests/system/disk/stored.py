"""The values in `version_1`, which every release must open. Never write that folder again."""

import datetime as dt

import numpy as np
import pandas as pd
import pyarrow as pa

import bridge

METADATA = {"version": "v3", "shards": [1, 2]}
TIED = np.arange(6, dtype="float32").reshape(2, 3)
VALUES = {
    "tensor": np.arange(12, dtype="int16").reshape(3, 4),
    "empty": np.zeros((0, 2)),
    "structured": np.array([(1, 2.5)], [("a", "i4"), ("b", "f8")]),
    "table": pa.table({"city": ["Oslo", None], "rain": [763, 16]}),
    "frame": pd.DataFrame({"x": [1.5, 2.5], "n": [1, 2]}, pd.Index([7, 9], name="id")).set_axis(
        [1, 2], axis=1
    ),
    "tree/é 模型": {"a": TIED, "b": TIED, "when": dt.date(2024, 2, 29), "rest": (None, b"x", {1})},
    "blocks": [np.full(1 << 16, n, "uint8") for n in (1, 2)],
    "records": bridge.Records([{"id": 1}, {"id": 2}]),
}
