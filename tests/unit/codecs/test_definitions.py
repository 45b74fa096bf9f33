"""Lambdas, and the classes of a script or a notebook, reach a reader that allows pickles."""

import io
import sys

import numpy as np
import pytest

import bridge
from tests.support import values as v
from tests.support.observe import address, in_arena
from tests.support.values import through

NOTEBOOK = """
import collections, dataclasses, enum
SCALE = 2
OPTIONS = {"shift": 0}

class Model:
    def predict(self, x):
        return helper(x)

def helper(x):
    return SCALE * x + OPTIONS["shift"]

@dataclasses.dataclass
class Sample:
    size: int
    def scaled(self):
        return SCALE * self.size

class Colour(enum.Enum):
    RED = 1

Point = collections.namedtuple("Point", "x y")
"""


@pytest.fixture
def notebook(worker, peer):
    (process := peer(worker, pickle=True))(NOTEBOOK)
    return process


def test_a_lambda_and_a_local_class(pickling):
    weights = np.ones(1000)

    class Local:
        total = 3

    function, local = through(pickling, [lambda: weights, Local()])
    assert function().sum() == 1000 and in_arena(address(function())) and local.total == 3


def test_an_open_file_is_refused(pickling):
    with open(__file__) as file, pytest.raises(bridge.UnsupportedType, match="open file"):
        pickling.put([file])
    assert through(pickling, io.StringIO("a")).read() == "a"


def test_a_reader_that_lacks_a_class_is_given_it(notebook, pickling, attached):
    notebook("""
        client.put([Model(), Model(), helper], name="pickled")
        client.put([Sample(3), Colour.RED, Point(1, 2)], name="plain")
        None
    """)
    first, second, helper = pickling.get("pickled")
    assert (first.predict(1), helper(2), type(first)) == (2, 4, type(second))
    sample, colour, point = pickling.get("plain")
    assert (sample.scaled(), colour.name, point.y) == (6, "RED", 2)
    with pytest.raises(bridge.UnsupportedType, match="define it first"):
        attached.get("plain")


def test_a_reader_that_has_the_class_uses_its_own(notebook, worker, peer):
    notebook("client.put(Model(), name='pickled'); client.put(Sample(3), name='plain'); None")
    (trusting := peer(worker, pickle=True))(NOTEBOOK)
    (wary := peer(worker))(NOTEBOOK)
    assert trusting("type(client.get('pickled')) is Model")
    assert wary("client.get('plain') == Sample(3)")


def test_no_definition_is_stale(notebook, pickling):
    for change, expected in (
        ("pass", (2, 2)),
        ("SCALE = 3", (3, 3)),
        ("OPTIONS['shift'] = 1", (4, 3)),
        ("Sample.scaled = lambda self: 0", (4, 0)),
        ("def helper(x): return -x", (-1, 0)),
    ):
        notebook(change)
        notebook("client.put(Model(), name='a'); client.put(Sample(1), name='b'); None")
        assert (pickling.get("a").predict(1), pickling.get("b").scaled()) == expected


@pytest.mark.parametrize("used", ["np.ones(1 << 20)", "threading.Lock()"])
def test_a_global_that_is_large_or_cannot_be_pickled_stays_behind(notebook, pickling, used):
    assert notebook(f"SCALE = {used}; client.put(Model(), name='m').bytes") < 1000
    assert notebook("type(client.get('m')) is Model")
    with pytest.raises(bridge.UnsupportedType, match="Model"):
        pickling.get("m")


def test_a_small_arrow_array_comes_with_the_code(notebook, pickling):
    notebook("""
        import pyarrow as pa
        WORDS = pa.array(["to", "be"], pa.string_view())
        class Vocabulary:
            def words(self):
                return WORDS.to_pylist()
        client.put(Vocabulary(), name="vocabulary")
        None
    """)
    assert pickling.get("vocabulary").words() == ["to", "be"]


def test_a_reader_that_allows_pickles_imports_a_class_as_pickle_would(pickling, worker, peer):
    pickling.put([v.Key("a"), v.Batch(a=1)], name="v")
    assert peer(worker, pickle=True)("[type(x).__name__ for x in client.get('v')]") == [
        "Key",
        "Batch",
    ]


def test_a_definition_that_came_through_a_socket_is_not_loaded(notebook, worker, stack):
    notebook("client.put(Point(1, 2), name='p'); None")
    plain = stack.enter_context(bridge.connect(worker.endpoint, pickle=True, enabled=False))
    assert type(plain.get("p")) is tuple


def test_another_pythons_code_is_refused(notebook, pickling, monkeypatch):
    notebook("client.put(Model(), name='class'); client.put(lambda: 1, name='lambda'); None")
    monkeypatch.setattr(sys.implementation, "cache_tag", "cpython-399")
    for name in ("class", "lambda"):
        with pytest.raises(bridge.UnsupportedType, match="and this is cpython-399"):
            pickling.get(name)
