"""A block moves to disk and back while a client imports it, as in `native/store/residency.cpp`."""

from functools import partial

import pytest

from tests.model.explorer import FENCE, Again, Explorer, Violation, load, read, store, update, write

OLD, NEW = "the old value", "the new value"


def importer(without, writes):
    yield update("pin", lambda _: True)
    if without != "the importer's fence":
        yield FENCE
    if without != "the look at the mark" and (yield load("away")):
        yield update("pin", lambda _: False)
        return "asked"
    data = "data", (yield load("offset"))
    found = yield read(data)
    assert found == OLD, f"the view's data is {found}"
    if writes:
        if without != "clearing the clean flag":
            yield update("clean", lambda _: False, relaxed=True)
        yield write(data, NEW)
    yield update("pin", lambda _: False)
    return "wrote" if writes else "read"


def turn(without, state):
    """It spills the block from place 0, brings it back to place 1, and spills it once more."""
    place, on_disk, stage = state
    if stage == "spilled" and place == 0:
        yield write(("data", 1), on_disk)
        yield store("offset", 1)
        yield update("clean", lambda _: True)
        yield update("away", lambda _: False, relaxed=without == "a restore's release")
        return Again((1, on_disk, "resident"))
    if stage != "resident":
        yield load("away")
        return Again(state)
    yield update("away", lambda _: True)
    if without != "the worker's fence":
        yield FENCE
    if (yield load("pin")):
        yield update("away", lambda _: False)
        return Again((place, on_disk, "stayed"))
    if not (yield load("clean")):
        on_disk = yield read(("data", place))
    yield write(("data", place), "the next tenant's")
    return Again((place, on_disk, "spilled"))


def audit(state, results):
    place, on_disk, stage = state
    found = on_disk if stage == "spilled" else (yield read(("data", place)))
    expected = {"wrote": {NEW}, "killed": {OLD, NEW}}.get(results[0], {OLD})
    assert found in expected, f"its data is {found}"


def run(writes, without=None):
    memory = {"pin": False, "away": False, "clean": False, "offset": 0}
    memory |= {("data", 0): OLD, ("data", 1): "another's"}
    clients = {"importer": partial(importer, without, writes)}
    plain = [("data", 0), ("data", 1)]
    return Explorer(
        memory, plain, clients, partial(turn, without), (0, None, "resident"), audit
    ).run()


@pytest.mark.parametrize(("writes", "ending"), [(False, "read"), (True, "wrote")])
def test_every_order_is_safe(writes, ending):
    assert run(writes) == {("asked",), (ending,), ("killed",)}


@pytest.mark.parametrize(
    "without",
    [
        "the importer's fence",
        "the worker's fence",
        "the look at the mark",
        "a restore's release",
        "clearing the clean flag",
    ],
)
def test_each_safeguard_is_needed(without):
    with pytest.raises(Violation, match="data"):
        run(True, without)
