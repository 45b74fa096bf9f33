"""No view or handle ever shows wrong bytes, and nothing leaks, in any order and after any kill."""

from functools import partial

import pytest

from tests.model.explorer import Explorer, Violation, load, store, write
from tests.model.table import LENT, OPEN, Block, Client, Ledger, Worker

FIRST, SECOND = "the first", "the second"


def export(me):
    if not (yield from me.claim()):
        return "revoked"
    yield write("data", FIRST)
    yield from me.seal(0, FIRST)
    yield from me.unmark()
    return "exported"


def reading(me, aliases=False):
    if not (content := (yield from me.open(0, aliases))):
        return "missed"
    yield from me.use(content)
    yield from me.unmark()
    return "read"


def take(me):
    if not (content := (yield from me.open(0))):
        return "missed"
    if taken := (yield from me.close(0)):
        yield from me.use(content)
    yield from me.unmark()
    return "took" if taken else "missed"


def close(me):
    return "closed" if (yield from me.close(0)) else "missed"


def reseal(me):
    """Exports its view as a second handle."""
    if not (content := (yield from me.open(0))):
        return "missed"
    yield from me.seal(1, content, first=False)
    yield from me.unmark()
    return "resealed"


def renew(me):
    """Uses its last block for its next export."""
    if not (yield from me.renew(0)):
        return "declined"
    yield write("data", SECOND)
    yield from me.seal(2, SECOND)
    yield from me.unmark()
    return "renewed"


def close_and_renew(me):
    yield from me.close(0)
    return (yield from renew(me))


def receive(me, holder=None):
    """Writes to a channel's item if nobody else holds it."""
    yield from me.open(0)
    yield from me.close(0)
    if is_own := (yield from me.take_over(holder)):
        yield write("data", SECOND)
    yield from me.unmark()
    return "wrote" if is_own else "shared"


def keep_reading(me):
    yield from me.use(FIRST)
    yield from me.unmark()
    return "read"


def take_and_fork(me):
    content = yield from me.open(0)
    yield from me.close(0)
    yield from me.before_fork("child")
    yield store("forked", content)
    yield from me.unmark()
    return "forked"


def inherit(me):
    """Its view is valid if the fork has happened. If not, it must not outlive the parent."""
    if not (content := (yield load("forked"))):
        return "unborn"
    yield from me.use(content)
    yield from me.unmark()
    return "read"


# The clients' programs, and endings that must be reached, so that no check is idle.
STORIES = {
    "loan": ({"producer": export, "reader": take}, {("revoked", "missed"), ("exported", "took")}),
    "close": ({"producer": close, "reader": reading}, {("closed", "read"), ("closed", "missed")}),
    "take": ({"reader": take, "rival": take}, {("took", "missed"), ("missed", "took")}),
    "reseal": ({"producer": close, "reader": reseal}, {("closed", "resealed")}),
    "renew": ({"producer": close_and_renew, "reader": reading}, {("renewed", "read")}),
    "renew a resealed": ({"producer": close_and_renew, "reader": reseal}, {("renewed", "missed")}),
    "item and importer": (
        {"reader": receive, "rival": partial(reading, aliases=True)},
        {("wrote", "missed"), ("shared", "read")},
    ),
    "item and sender": (
        {"producer": keep_reading, "reader": partial(receive, holder="producer")},
        {("read", "wrote"), ("read", "shared")},
    ),
    "fork": ({"reader": take_and_fork, "child": inherit}, {("forked", "read")}),
}


def explorer_of(story, without=None):
    programs, _ = STORIES[story]
    sealed = story != "loan"  # the others begin where that one ends
    memory = {"block": Block(OPEN if sealed else LENT), "importers": frozenset(), "forked": None}
    memory |= {("slot", s): LENT for s in range(3)} | {("body", s): "stale" for s in range(3)}
    memory |= {("pin", name): does is keep_reading for name, does in programs.items()}
    memory |= {("ring", n): () for n in programs}
    memory |= {"data": FIRST, ("slot", 0): OPEN, ("body", 0): FIRST} if sealed else {"data": None}
    loans = {export: 0, reseal: 1, close_and_renew: 2}
    ledger = Ledger(
        boards=tuple((name, 0) for name in programs),
        lent=frozenset((loans[does], name) for name, does in programs.items() if does in loans),
        handles=frozenset({0} if sealed else ()),
        may_revoke=not sealed,
        reuses_slots=story == "close",
    )

    def audit(ledger, results):
        assert results.count("took") <= 1, "a handle was taken twice"
        dead = {name for name, result in zip(programs, results, strict=True) if result == "killed"}
        if "unborn" in results:  # the parent closes the socket of a child that never came
            dead.add("child")
        return Worker(ledger, without).audit(range(3), dead)

    def run(name):
        return programs[name](Client(name, without))

    clients = {name: partial(run, name) for name in programs}
    return Explorer(memory, ["data"], clients, lambda s: Worker(s, without).turn(), ledger, audit)


@pytest.mark.parametrize("story", STORIES)
def test_every_order_is_safe(story):
    endings = explorer_of(story).run()
    assert endings >= STORIES[story][1]
    assert {ending.index("killed") for ending in endings if "killed" in ending} == {0, 1}


@pytest.mark.parametrize(
    ("without", "story", "harm"),
    [
        ("the fence after a pin", "close", "data"),
        ("the re-read after a pin", "close", "data"),
        ("the fence before a scan", "close", "data"),
        ("the fence before a descriptor", "close", "a view of the next tenant's data"),
        ("an unpin's release", "close", "races with a read"),
        ("an unpin's note", "close", "the block has leaked"),
        ("the rescan after a death", "close", "has leaked"),
        ("a seal's release", "loan", "a view of stale data"),
        ("the swap in a revoke", "loan", "data|freed"),
        ("the look at a dead client's slots", "loan", "lost its data|freed"),
        ("the second drain", "reseal", "lost its data|freed"),
        ("the fence before renewing", "renew", "data"),
        ("the importer's bit", "renew", "data"),
        ("the re-read before freeing", "renew", "data|freed"),
        ("forbidding renewal", "renew a resealed", "lost its data"),
        ("the fence before taking over", "item and importer", "data"),
        ("forbidding renewal", "item and importer", "data"),
        ("the look at the sender's pin", "item and sender", "data"),
        ("the order of a scan", "fork", "data"),
    ],
)
def test_each_safeguard_is_needed(without, story, harm):
    with pytest.raises(Violation, match=f"^[^\n]*({harm})"):
        explorer_of(story, without).run()
