"""No item comes twice, is lost or leaks, and nobody is wedged, in any order and after any kill."""

from functools import partial
from typing import NamedTuple

import pytest

from tests.model.channels import CELLS, CLOSED, DIED, OPEN, RETRY, WAITING, ChannelOps
from tests.model.explorer import Again, Explorer, Violation, choose, load, store


def send(me):
    if (result := (yield from me.send(me.name))) in ("full", "finished"):
        yield from me.close(me.name)
    return result


def receive(me):
    return me.receive(me.name if me.name in me.groups else "group")


def sleep(me):
    """It has just found the channel empty."""
    return "asleep" if (yield from me.await_item("group")) else "awake"


def sleep_for_room(me):
    return "asleep" if (yield from me.await_room()) else "awake"


def withdraw(me):
    yield from me.withdraw("old")
    return "withdrew"


def serve(me):
    if (result := (yield from me.receive("group", serves=True))) == "old":
        yield store(("slot", me.name), OPEN)
        yield from me.answer(me.name)
    return result


def give_up(me):
    yield from me.hang_up("old")
    return "gave up"


class Story(NamedTuple):
    programs: dict
    endings: set  # that must be reached, so that no check is idle
    backlog: tuple = ()
    groups: tuple = ("group",)
    depth: int = 2
    drops: bool = False


STORIES = {
    "senders": Story({"a": send, "b": send}, {("sent", "sent")}),
    "last place": Story({"a": send, "b": send}, {("sent", "full"), ("full", "sent")}, ("old",)),
    "receivers": Story({"a": receive, "b": receive}, {("old", "older")}, ("older", "old")),
    "full": Story({"a": send, "b": receive}, {("sent", "old"), ("full", "old")}, ("old",), depth=1),
    "drop": Story(
        {"a": send, "b": receive}, {("sent", "old"), ("sent", "a")}, ("old",), depth=1, drops=True
    ),
    "groups": Story({"a": receive, "b": receive}, {("old", "old")}, ("old",), ("a", "b")),
    "finish": Story({"a": send, "b": ChannelOps.finish}, {("sent", "finished"), ("finished",) * 2}),
    "sleep": Story({"a": send, "b": sleep}, {("sent", "asleep"), ("sent", "awake")}),
    "finish when full": Story(
        {"a": receive, "b": ChannelOps.finish}, {("older", "finished")}, ("older", "old")
    ),
    "withdraw": Story(
        {"a": withdraw, "b": sleep_for_room},
        {("withdrew", "asleep"), ("withdrew", "awake")},
        ("old",),
        depth=1,
    ),
    "servers": Story({"a": serve, "b": serve}, {("old", "empty"), ("empty", "old")}, ("old",)),
    "time out": Story({"a": serve, "caller": give_up}, {("old", "gave up")}, ("old",)),
}


def explorer_of(story, without=None):
    programs, _, backlog, groups, depth, drops = STORIES[story]
    steps = partial(ChannelOps, groups=groups, depth=depth, drops=drops, without=without)
    is_call = serve in programs.values()
    producers = {name: name for name, does in programs.items() if does in (send, serve)}
    producers |= dict.fromkeys(backlog, "caller" if is_call else None)
    memory = {"head": 1 + len(backlog), "event count": None, "call": WAITING if is_call else None}
    memory |= {("cursor", group): 1 for group in groups} | {"under end": (0, None)}
    memory |= {("cell", cell): (0, None) for cell in range(CELLS)}
    memory |= {("got", name): () for name in (*programs, "audit")}
    for slot in (*producers, "audit"):
        memory |= {("slot", slot): CLOSED if programs.get(slot) is serve else OPEN}
        memory |= {("place", slot): None}
    for number, slot in enumerate(backlog, start=1):
        memory |= {("cell", number % CELLS): (number, slot), ("place", slot): number}

    def run(name, _=None):
        result = yield from programs[name](steps(name))
        return Again(RETRY) if result == RETRY else result

    def worker(repaired):
        name = yield choose(*programs)
        if not repaired and (yield load(("dead", name))):
            yield from steps("worker").after_death(name, producers)
            return Again(True)
        return Again(repaired)

    def alone(step):
        for _ in range(9):
            if (result := (yield from step())) != RETRY:
                return result
        raise AssertionError("the channel is wedged")

    def audit(repaired, results):
        """Before any repair, a killed client is as one that is stopped."""
        me, outcomes = steps("audit"), dict(zip(programs, results, strict=True))
        dead = next((name for name, result in outcomes.items() if result == "killed"), None)
        if "asleep" in results and not dead:
            assert (yield load("event count")) == "notified", "a sleeper was not woken"
        for group in () if is_call else groups:
            for _ in range(depth + 1):
                last = yield from alone(partial(me.receive, group))
            assert last in ("empty", "finished"), "the channel held more than its depth"
        got = []
        for name in (*programs, "audit"):
            got += yield load(("got", name))
        assert len(set(got)) == len(got), "an item was delivered twice"
        sent = [*backlog, *(name for name, result in outcomes.items() if result == "sent")]
        lost = {(group, slot) for group in groups for slot in sent} - {*got}
        may_lose = drops + (programs.get(dead) is receive) + (story == "withdraw")
        assert is_call or len(lost) <= may_lose, "an item was lost"
        if not story.startswith("finish") and not is_call:
            assert (yield from alone(partial(me.send, "audit"))) == "sent", "the channel is wedged"
        if dead and not repaired:
            yield from me.after_death(dead, producers)
        call = yield load("call")
        assert call is None or call[0] != "claimed", "a caller waits for a dead receiver"
        assert call != WAITING or not got, "a served request can be served again"
        kept = {"old"} if call == WAITING else {call[1]} if call and call != DIED else set()
        for slot in producers.keys() - kept:
            assert (yield load(("slot", slot))) == CLOSED, "an item has leaked"

    return Explorer(memory, [], {n: partial(run, n) for n in programs}, worker, False, audit)


@pytest.mark.parametrize("story", STORIES)
def test_every_order_is_safe(story):
    endings = explorer_of(story).run()
    assert endings >= STORIES[story].endings
    assert {ending.index("killed") for ending in endings if "killed" in ending} == {0, 1}


@pytest.mark.parametrize(
    ("without", "story", "harm"),
    [
        ("the compare-and-swap of a cell", "senders", "an item was lost|leaked"),
        ("moving the head for another", "senders", "wedged"),
        ("the compare-and-swap of a cursor", "receivers", "delivered twice"),
        ("the fence before retiring", "groups", "leaked"),
        ("the repair after a death", "groups", "leaked"),
        ("the repair after a death", "servers", "waits for a dead receiver"),
        ("the compare-and-swap of a call", "servers", "served again"),
        ("the fence before notifying", "sleep", "not woken"),
        ("the fence after listening", "sleep", "not woken"),
        ("the look after listening", "sleep", "not woken"),
        ("the cell under the end", "finish when full", "an item was lost|leaked"),
        ("the notification after a withdrawal", "withdraw", "not woken"),
        ("the look at the oldest item", "withdraw", "not woken"),
    ],
)
def test_each_safeguard_is_needed(without, story, harm):
    with pytest.raises(Violation, match=f"^[^\n]*({harm})"):
        explorer_of(story, without).run()
