"""A group's turn and its claims, as `table/queue.hpp` and `session/channels.cpp` take them.

`channels.py` takes the winning of an item as one step. This shows that the steps which it really
takes have one winner, and that a claimed item outlives its receiver. An item is its number.
"""

from functools import partial

import pytest

from tests.model.explorer import FENCE, Again, Explorer, Violation, cas, choose, load, update

PENDING, HELD, RETURNED = "pending", "held", "returned"
ENTRIES = range(2)


class Steps:
    def __init__(self, name, items, without):
        self.name, self.items, self.without = name, items, without

    def advance(self, number, entry=None):
        won = False
        while True:
            turn = yield load("turn")
            if (yield load("cursor")) != number:
                return won
            if turn[0] == number:
                yield cas("cursor", number, number + 1)
                return won
            if self.without == "settling the last turn" or not (yield from self.settle()):
                won = (yield cas("turn", turn, (number, entry))) == turn

    def settle(self):
        if (turn := (yield load("turn")))[1] is None:
            return False
        seen = yield load(("claim", turn[1]))
        if seen and seen[0] == PENDING and (yield load("turn")) == turn:
            yield cas(("claim", turn[1]), seen, (HELD, *seen[1:]))
        yield cas("turn", turn, (turn[0], None))
        return True

    def retire(self, number):
        yield FENCE
        if (yield load("cursor")) <= number:
            return
        for entry in () if self.without == "the look at the claims" else ENTRIES:
            if (state := (yield load(("claim", entry)))) and state[2] == number:
                return
        yield cas(("open", number), True, False)

    def receive(self):
        if (number := (yield load("cursor"))) > self.items:
            return "empty"
        if won := (yield from self.advance(number)):
            yield from self.note(number)
        yield from self.retire(number)
        return number if won else "lost"

    def claim(self):
        if (number := (yield load("cursor"))) > self.items:
            return "empty"
        for entry in ENTRIES:
            if (yield cas(("claim", entry), None, (PENDING, self.name, number))) is None:
                break
        else:
            return "lost"  # it saw an entry as taken that has been freed since
        if (yield from self.advance(number, entry)):
            yield from self.settle()
            return (yield from self.use(entry, number))
        yield update(("claim", entry), lambda _: None)
        yield from self.retire(number)
        return "lost"

    def claim_returned(self):
        for entry in ENTRIES:
            if not (state := (yield load(("claim", entry)))) or state[0] != RETURNED:
                continue
            if (yield cas(("claim", entry), state, (HELD, self.name, state[2]))) == state:
                return (yield from self.use(entry, state[2]))
        return "empty"

    def use(self, entry, number):
        assert (yield load(("open", number))), "a claimed item was closed"
        yield from self.note(number)
        held = HELD, self.name, number
        assert (yield cas(("claim", entry), held, None)) == held, "a claim was not held"
        yield from self.retire(number)
        return number

    def note(self, number):
        yield update(("got", self.name), lambda seen: (*seen, number), relaxed=True)

    def after_death(self, name):
        if self.without != "deciding the turn":
            if (yield load("turn"))[0] == (cursor := (yield load("cursor"))):
                yield from self.advance(cursor)
            yield from self.settle()
        for entry in ENTRIES:
            if (state := (yield load(("claim", entry)))) and state[1] == name:
                returned = (RETURNED, None, state[2]) if state[0] == HELD else None
                yield cas(("claim", entry), state, returned)
        for number in range(1, self.items + 1):
            yield from self.retire(number)


STORIES = {  # what the two do, the items that are queued, and an ending that must be reached
    "one item": (Steps.claim, Steps.claim, 1, ("lost", 1)),
    "a claim and a receive": (Steps.claim, Steps.receive, 2, (1, 2)),
    "a returned item": (Steps.claim, Steps.claim_returned, 1, ("killed", 1)),
}


def explorer_of(story, without=None):
    *both, items, _ = STORIES[story]
    programs, numbers = dict(zip("ab", both, strict=True)), range(1, items + 1)
    steps = partial(Steps, items=items, without=without)
    memory = {"cursor": 1, "turn": (0, None)} | {("claim", entry): None for entry in ENTRIES}
    memory |= {("open", number): True for number in numbers}
    memory |= {("got", name): () for name in (*programs, "audit")}

    def worker(repaired):
        name = yield choose(*programs)
        if not repaired and (yield load(("dead", name))):
            yield from steps("worker").after_death(name)
            return Again(True)
        return Again(repaired)

    def idle(repaired):
        """The repair is left to the audit, which takes far fewer states."""
        yield choose(None)
        return Again(repaired)

    def audit(repaired, results):
        me = steps("audit")
        dead = next((n for n, end in zip(programs, results, strict=True) if end == "killed"), None)
        if dead and not repaired:
            yield from me.after_death(dead)
        for step in (me.claim_returned, me.claim) * items:
            yield from step()
        got, done = [], set()
        for name in (*programs, "audit"):
            got += (yield load(("got", name))) if name != dead else ()
            done |= {*(yield load(("got", name)))}
        assert len(set(got)) == len(got), "an item was repeated, though its receiver lives"
        assert len(done) >= items - (programs.get(dead) is Steps.receive), "an item was lost"
        for number in numbers:
            assert not (yield load(("open", number))), "an item has leaked"

    clients = {name: partial(does, steps(name)) for name, does in programs.items()}
    return Explorer(
        memory, [], clients, worker if story == "a returned item" else idle, False, audit
    )


@pytest.mark.parametrize("story", STORIES)
def test_every_order_is_safe(story):
    assert STORIES[story][-1] in explorer_of(story).run()


@pytest.mark.parametrize(
    ("without", "story", "harm"),
    [
        ("settling the last turn", "a claim and a receive", "not held|lost"),
        ("the look at the claims", "one item", "was closed"),
        ("deciding the turn", "one item", "lost"),
    ],
)
def test_each_safeguard_is_needed(without, story, harm):
    with pytest.raises((Violation, AssertionError), match=f"^[^\n]*({harm})"):
        explorer_of(story, without).run()
