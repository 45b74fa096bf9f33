"""Any file, as a tensor of its bytes."""

import io
import os
import stat
from typing import IO, Any

import numpy as np

from bridge.errors import UnsupportedType
from bridge.files.streams import Contents, FileTensor, OnProgress, one_tensor
from bridge.tensors.payload import Admit


def read_raw(file: IO[bytes], on_progress: OnProgress, check_size: Admit) -> Contents:
    about = os.fstat(file.fileno())
    # Those of /proc say that they are empty.
    if not stat.S_ISREG(about.st_mode) or (not about.st_size and file.read(1)):
        raise io.UnsupportedOperation

    def rewound() -> IO[bytes]:
        file.seek(0)
        return file

    return one_tensor(FileTensor(np.dtype(np.uint8), (about.st_size,), False, rewound), on_progress)


def write_raw(file: IO[bytes], value: Any, _labels: object) -> None:
    if not (isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 1):
        raise UnsupportedType("--raw writes a flat tensor of uint8, as `bridge put --raw` makes")
    file.write(np.ascontiguousarray(value).data)
