"""The quick fingerprint is the snapshot's, or else it says that it does not know."""

from pathlib import Path

import numpy as np
import pytest

from bridge.client.builds.recipe import Recipe
from bridge.client.builds.rules import make_rules
from bridge.dependencies import glance

SIZES = {"small": 3, "all": [3, 9]}
CALLS = []


def helper(number):
    CALLS.append(number)
    return np.ones(SIZES["small"]) * number


def enclosing(first, second=None):
    return lambda: (helper(first), second)


def with_defaults(a=1, b="two", *, c=3.0, d=None):
    return a, b, c, d


def fingerprints(function, **options):
    options = dict.fromkeys(["version", "depends_on", "ignore", "ttl_s", "persist"]) | options
    rules = make_rules(**options)
    whole = Recipe(function, rules).snapshot.fingerprint
    return glance.fingerprint_of(function, rules.ignore, rules.options), whole


@pytest.mark.parametrize("options", [{}, {"version": 2, "depends_on": ["a", 1], "ignore": "x"}])
@pytest.mark.parametrize(
    "function",
    [
        helper,
        with_defaults,
        enclosing(1, "a"),
        enclosing(Path("a"), (1, 2)),
        enclosing("a" * 99999),
    ],
)
def test_it_knows_a_function_that_reads_immutable_data(function, options):
    quick, whole = fingerprints(function, **options)
    assert quick == whole


@pytest.mark.parametrize("function", [enclosing([1]), enclosing(helper), lambda: SIZES["all"], len])
def test_it_does_not_know_any_other(function):
    assert fingerprints(function)[0] is None


def test_it_sees_a_change(monkeypatch):
    first, _ = fingerprints(helper)
    monkeypatch.setitem(SIZES, "small", 4)
    assert glance.fingerprint_of(helper, frozenset(), ()) not in (first, None)
    monkeypatch.setitem(globals(), "np", None)
    assert glance.fingerprint_of(helper, frozenset(), ()) is None
