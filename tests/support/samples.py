"""What each language must pass on unchanged."""

import ml_dtypes
import numpy as np
import pyarrow as pa

TENSORS = {
    "matrix": np.arange(12, dtype="float32").reshape(3, 4),
    "transposed": np.arange(24, dtype="int16").reshape(2, 3, 4).transpose(2, 0, 1),
    "scalar": np.array(7, "int64"),
    "empty": np.zeros((0, 3), "uint8"),
    "bfloat16": np.arange(5).astype(ml_dtypes.bfloat16),
    "in pieces": np.arange(1_200_000),
}
TABLE = pa.table({"city": ["Oslo", None], "rain_mm": [763, 16]})
IN_SEVERAL_BLOCKS = [np.arange(100_001), TABLE, np.arange(70_003.0), np.ones(3, "int8")]
OWN = np.arange(1, 7, dtype="float32").reshape(2, 3)  # each language makes this by itself


def assert_equal(found, wanted):
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    assert found.tobytes() == wanted.tobytes()
