"""The fuzzers' targets without Atheris, and what it has found."""

import random

import pyarrow as pa
import pytest

import bridge
from bridge.codecs import arrow
from bridge.wire.descriptor import Layout
from tests.stress import fuzz


@pytest.mark.parametrize("name", ["request", "tree", "table", "ref", "files"])
def test_damaged_seeds_raise_only_our_errors(name):
    chance, target = random.Random(0), getattr(fuzz, name)
    seeds = fuzz.seeds()[target]
    for _ in range(500):
        data = bytearray(chance.choice(seeds))
        for _ in range(chance.randrange(3)):
            data[chance.randrange(len(data))] = chance.randrange(256)
        target(bytes(data))


NESTED = pa.array([{"NAME": 1}])


@pytest.mark.parametrize(
    "columns", [{"NAME": [1]}, {"a": NESTED}, {"a": pa.DictionaryArray.from_arrays([0], NESTED)}]
)
def test_a_column_name_that_is_not_utf8(columns):
    data = fuzz.staged(arrow.ArrowPayload(pa.table(columns), lambda *_, **__: None, None))
    region = fuzz.region_of(data.replace(b"NAME", b"\xa4AME"))
    with pytest.raises(bridge.BadRequest, match="valid Arrow data: 'utf-8'"):
        arrow.read([region], Layout("arrow", None, (), len(data), "inline"))
