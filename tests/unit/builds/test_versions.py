"""What `get_or_put` accepts, and which of a value's versions its name or its key gives."""

import os
import sys
import types

import numpy as np
import pytest

import bridge
from bridge.wire.limits import MAX_VERSIONS
from tests.support.common import eventually
from tests.support.observe import is_empty
from tests.support.processes import crash


def never():
    raise AssertionError("it was built")


def maker(label):
    return lambda: [label, os.urandom(8)]


class Names:
    """A client's names, as a cache has its keys."""

    def __init__(self, client):
        self.get_or_put = client.get_or_put
        self.get = client.get
        self._client = client

    def __setitem__(self, name, value):
        self._client.put(value, name=name)

    def __delitem__(self, name):
        self._client.close(name)


@pytest.fixture(params=["names", "cache"])
def shelves(request, client):
    return Names(client) if request.param == "names" else client.cache("c")


def test_two_programs_keep_their_own_values_under_one_name(shelves):
    first, second = (shelves.get_or_put("model", maker(label)) for label in "ab")
    assert (first[0], second[0]) == ("a", "b")
    assert shelves.get("model") == second
    for label, value in [("a", first), ("b", second), ("a", first)]:
        assert shelves.get_or_put("model", maker(label)) == value
        assert shelves.get("model") == value


def test_a_version_is_one_more_dependency(shelves):
    values = [shelves.get_or_put("x", maker("a"), version=own) for own in (None, 1, "1")]
    assert len({own[1] for own in values}) == 3
    assert shelves.get_or_put("x", maker("a"), version=1) == values[1]
    assert shelves.get_or_put("x", maker("b"), version=1)[0] == "b"


def test_none_is_a_value_like_any_other(shelves, reasons):
    assert [shelves.get_or_put("x", lambda: None, version="1") for _ in range(2)] == [None, None]
    assert len(reasons()) == 1


def test_what_was_published_is_accepted_as_it_is(shelves):
    shelves.get_or_put("x", maker("a"))
    shelves["x"] = "published"
    assert shelves.get_or_put("x", maker("a")) == shelves.get_or_put("x", never) == "published"


def test_a_value_that_is_published_during_a_build_stays(shelves):
    def build():
        shelves["x"] = "published"
        return "built"

    assert shelves.get_or_put("x", build, ignore="shelves") == "built"
    assert shelves.get("x") == "published"


def test_a_value_that_was_removed_is_built_again(shelves):
    first = shelves.get_or_put("x", maker("a"))
    del shelves["x"]
    assert shelves.get_or_put("x", maker("a")) != first


def test_versions_outlast_a_crash(shelves, worker):
    values = [shelves.get_or_put("x", maker(label)) for label in "abc"]
    crash(worker)
    assert [shelves.get_or_put("x", maker(label)) for label in "abc"] == values


def test_the_versions_that_were_used_longest_ago_make_way(shelves, client):
    kept = shelves.get_or_put("x", maker("kept"))
    for number in range(3 * MAX_VERSIONS):
        shelves.get_or_put("x", maker(number))
        assert shelves.get_or_put("x", maker("kept")) == kept
    eventually(lambda: client.stats().used_bytes <= (MAX_VERSIONS + 1) * 256)


def test_a_version_that_a_changed_file_has_outdated_goes_at_once(shelves, client, tmp_path):
    path = tmp_path / "data"
    for number in range(5):
        path.write_text(str(number))
        assert shelves.get_or_put("x", lambda: np.full(1000, int(path.read_text())))[0] == number
    del shelves["x"]
    eventually(lambda: is_empty(client))


def test_ttl(shelves):
    first = shelves.get_or_put("x", maker("a"), ttl_s=0.2)
    eventually(lambda: shelves.get_or_put("x", maker("a"), ttl_s=0.2) != first)


def test_a_published_version_is_accepted_and_another_is_replaced(client):
    client.put("published", name="x", metadata={"version": "v1"})
    assert client.get_or_put("x", never, version="v1") == "published"
    assert client.get_or_put("x", lambda: "built", version="v2") == client.get("x") == "built"


def test_a_value_that_no_longer_opens_is_built_again(worker, stack, monkeypatch, reasons):
    client = stack.enter_context(bridge.connect(worker.endpoint, pickle=True))
    monkeypatch.setitem(sys.modules, "shapes", shapes := types.ModuleType("shapes"))

    def define(name):
        vars(shapes).pop("Old", None)
        kind = type(name, (), {"__module__": "shapes"})
        setattr(shapes, name, kind)
        return lambda: kind()

    assert type(client.get_or_put("x", define("Old"), ignore="kind")).__name__ == "Old"
    assert type(client.get_or_put("x", define("New"), ignore="kind")).__name__ == "New"
    assert "no longer opens" in reasons()[1]


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        (("x", 5), {}, "build"),
        ((None, never), {}, "name"),
        (("x", never), {"persist": True}, "data_dir"),
        (("x", never), {"version": object()}, "version"),
        (("x", never), {"framework": "none"}, "framework"),
        (("x", never), {"ttl_s": "soon"}, "ttl_s"),
        (("x", never), {"ignore": 5}, "ignore"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_is_built(any_client, arguments, options, cause):
    with pytest.raises(bridge.BadRequest, match=cause):
        any_client.get_or_put(*arguments, **options)


class Offset:
    def __init__(self, size):
        self.size = size

    def add(self, number):
        return number + self.size


def test_a_method_that_looks_like_a_write_counts_with_the_object_that_it_has_now(client):
    def build():
        return offset.add(1)

    for size in range(4):
        offset = Offset(size)
        assert client.get_or_put("sum", build) == 1 + size
