"""Pieces of a pickle that stand for something else, and a file that bounds a pickle."""

import io
import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any


class Deferred:
    """Is unpickled as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> Any:
        return self._reduced


def leaf(number: int) -> Any:
    """A pickle calls this for an object that travels beside it, and `Unpickler` gives that."""
    raise pickle.UnpicklingError("only Bridge can open this pickle")


class LimitedFile(io.BytesIO):
    """Before each write it calls `check` with the size that it would then have, which may raise."""

    def __init__(self, check: Callable[[int], None]) -> None:
        super().__init__()
        self._check = check

    def write(self, data: Any, /) -> int:
        self._check(self.tell() + memoryview(data).nbytes)
        return super().write(data)


class Unpickler(pickle.Unpickler):
    def __init__(self, data: Any, leaves: Sequence[Any], buffers: Iterable[Any] = ()) -> None:
        super().__init__(io.BytesIO(data), buffers=buffers)
        self._leaves = leaves

    def find_class(self, module: str, name: str) -> Any:
        is_leaf = (module, name) == (__name__, leaf.__name__)
        return self._leaves.__getitem__ if is_leaf else super().find_class(module, name)
