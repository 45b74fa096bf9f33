"""Classes that a second process can import, and a strict comparison of values."""

import dataclasses
import enum
from collections import OrderedDict, UserDict, deque, namedtuple
from collections.abc import Mapping
from typing import Generic, NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")
calls = []  # of the code of these classes

Pair = namedtuple("Pair", "a b")


class Step(NamedTuple):
    obs: np.ndarray
    reward: float = 0.0


@dataclasses.dataclass
class Sample:
    image: object
    label: object = 0
    size: int = dataclasses.field(init=False)

    def __post_init__(self):
        calls.append("post_init")
        self.size, self.note = 7, "not a field"


@dataclasses.dataclass(frozen=True, slots=True)
class Key:
    name: str
    number: int = 1


@dataclasses.dataclass
class Box(Generic[T]):
    item: T

    @dataclasses.dataclass
    class Inner:
        pass


@dataclasses.dataclass
class Closing:
    path: str

    def __del__(self):
        calls.append("del")


class Colour(enum.Enum):
    RED = 1
    MIXED = (1, 2)


class Level(enum.IntEnum):
    LOW = 1


class Split(enum.StrEnum):
    TRAIN = "train"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Attributes(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


class Tagged(list):
    def __init__(self, items, tag):
        super().__init__(items)
        self.tag = tag


class Text(str):
    pass


class Batch(UserDict):
    pass


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Tripwire:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def with_repeats():
    """A value that has objects in several places, and what other languages see of it."""
    array, text, hidden, versions = np.arange(3.0), "t" * 2000, [7], [1]
    inner = {"x": array}
    ordered = OrderedDict(k=inner)
    ordered._metadata = versions
    value = {"a": Tagged([1], hidden), "b": ordered, "c": [inner, ordered, array, versions]}
    plain = {"a": [1], "b": {"k": inner}, "c": [inner, {"k": inner}, array, versions]}
    rest = {"d": [hidden, hidden, text], "e": {text: 1}}
    return value | rest, plain | rest


def through(client, value, **options):
    return client.get(client.put(value), take=True, **options)


def assert_exact(got, put):
    assert type(got) is type(put)
    package = type(put).__module__.partition(".")[0]
    if put is np.ma.masked:
        assert got is put
    elif isinstance(put, np.ma.MaskedArray):
        assert_exact(*([x.data, x.mask, x.fill_value, x.hardmask] for x in (got, put)))
    elif isinstance(put, np.ndarray):
        assert_exact(got.dtype, put.dtype)
        assert got.shape == put.shape
        assert_exact(*(x.tolist() if x.dtype.kind in "OT" else x.tobytes() for x in (got, put)))
    elif isinstance(put, np.dtype):
        assert (got, repr(got), got.metadata) == (put, repr(put), put.metadata)
    elif package == "scipy":
        assert_exact(got.toarray(), put.toarray())
    elif package == "torch" and hasattr(put, "is_sparse"):
        facts = ("dtype", "layout", "shape", "requires_grad")
        assert [getattr(got, f) for f in facts] == [getattr(put, f) for f in facts]
        assert repr(got) == repr(put)
    elif isinstance(put, Mapping):
        assert_exact(list(got.items()), list(put.items()))
    elif isinstance(put, list | tuple | deque):
        for pair in zip(got, put, strict=True):
            assert_exact(*pair)
    elif isinstance(put, set | frozenset):
        assert got == put
    elif dataclasses.is_dataclass(put):
        names = [field.name for field in dataclasses.fields(put)]
        assert_exact(*([getattr(x, name) for name in names] for x in (got, put)))
    else:
        assert repr(got) == repr(put)
