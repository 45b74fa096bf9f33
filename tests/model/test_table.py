"""No view or handle ever shows wrong bytes, and nothing leaks, in any order and after any kill."""

from functools import partial
from typing import NamedTuple

import pytest

from tests.model.explorer import Explorer, Violation, load, store, write
from tests.model.table import LENT, OPEN, Block, Body, Client, Index, Setting, Worker

FIRST, SECOND = "the first", "the second"


def export(me, blocks=(0,)):
    for count, block in enumerate(blocks):
        if not (yield from me.claim(block)):
            yield from me.unpin(blocks[:count])
            return "revoked"
    for block in blocks:
        yield write(("data", block), FIRST)
    yield from me.seal(0, Body(FIRST, blocks))
    yield from me.unpin(blocks)
    return "exported"


def export_two(me):
    return export(me, (0, 1))


def reading(me, aliases=False):
    """It keeps only the last buffer, as a reader who keeps one leaf of a tree does."""
    if not (body := (yield from me.open(0, aliases))):
        return "missed"
    yield from me.unpin(body.blocks[:-1])
    yield from me.use(kept := body._replace(blocks=body.blocks[-1:]))
    yield from me.unpin(kept.blocks)
    return "read"


def take(me):
    if not (body := (yield from me.open(0))):
        return "missed"
    if taken := (yield from me.close(0)):
        yield from me.use(body)
    yield from me.unpin(body.blocks)
    return "took" if taken else "missed"


def close(me):
    return "closed" if (yield from me.close(0)) else "missed"


def reseal(me):
    """Exports its view of the last buffer as a second handle."""
    if not (body := (yield from me.open(0))):
        return "missed"
    yield from me.seal(1, body._replace(blocks=body.blocks[-1:]), first=False)
    yield from me.unpin(body.blocks)
    return "resealed"


def close_and_renew(me):
    """Uses its last block for its next export."""
    yield from me.close(0)
    if not (yield from me.renew(0, 0)):
        return "declined"
    yield write(("data", 0), SECOND)
    yield from me.seal(2, Body(SECOND))
    yield from me.unpin([0])
    return "renewed"


def receive(me, holder=None):
    """Writes to a channel's item if nobody else holds it."""
    blocks = (yield from me.open(0)).blocks
    yield from me.close(0)
    if is_own := (yield from me.take_over(blocks, holder)):
        yield write(("data", blocks[-1]), SECOND)
    yield from me.unpin(blocks)
    return "wrote" if is_own else "shared"


def keep_reading(me, block=0):
    yield from me.use(Body(FIRST, (block,)))
    yield from me.unpin([block])
    return "read"


def keep_reading_the_second(me):
    return keep_reading(me, 1)


def take_and_fork(me):
    body = yield from me.open(0)
    yield from me.close(0)
    yield from me.before_fork("child", body.blocks)
    yield store("forked", body)
    yield from me.unpin(body.blocks)
    return "forked"


def inherit(me):
    """Its view is valid if the fork has happened. If not, it must not outlive the parent."""
    if not (body := (yield load("forked"))):
        return "unborn"
    yield from me.use(body)
    yield from me.unpin(body.blocks)
    return "read"


class Story(NamedTuple):
    programs: dict
    endings: set  # that must be reached, so that no check is idle
    blocks: tuple = (0,)
    restarts: bool = False


_receive_from_producer = partial(receive, holder="producer")
STORIES = {
    "loan": Story(
        {"producer": export, "reader": take}, {("revoked", "missed"), ("exported", "took")}
    ),
    "close": Story(
        {"producer": close, "reader": reading}, {("closed", "read"), ("closed", "missed")}
    ),
    "take": Story({"reader": take, "rival": take}, {("took", "missed"), ("missed", "took")}),
    "reseal": Story({"producer": close, "reader": reseal}, {("closed", "resealed")}),
    "renew": Story({"producer": close_and_renew, "reader": reading}, {("renewed", "read")}),
    "renew a resealed": Story(
        {"producer": close_and_renew, "reader": reseal}, {("renewed", "missed")}
    ),
    "item and importer": Story(
        {"reader": receive, "rival": partial(reading, aliases=True)},
        {("wrote", "missed"), ("shared", "read")},
    ),
    "item and sender": Story(
        {"producer": keep_reading, "reader": _receive_from_producer},
        {("read", "wrote"), ("read", "shared")},
    ),
    "fork": Story({"reader": take_and_fork, "child": inherit}, {("forked", "read")}),
    "loan of two": Story({"producer": export_two}, {("revoked",), ("exported",)}, (0, 1)),
    "close of two": Story(
        {"producer": close, "reader": reading}, {("closed", "read"), ("closed", "missed")}, (0, 1)
    ),
    "reseal one of two": Story(
        {"producer": close, "reader": reseal}, {("closed", "resealed")}, (0, 1)
    ),
    "item of two": Story(
        {"producer": keep_reading_the_second, "reader": _receive_from_producer},
        {("read", "wrote"), ("read", "shared")},
        (0, 1),
    ),
    "restart in a loan": Story(
        {"producer": export_two}, {("revoked",), ("exported",)}, (0, 1), True
    ),
    "restart in a take": Story({"reader": take}, {("took",)}, (0, 1), True),
    "restart in a reseal": Story(
        {"producer": close, "reader": reseal}, {("closed", "resealed")}, restarts=True
    ),
    "restart in a renewal": Story(
        {"producer": close_and_renew}, {("renewed",), ("declined",)}, restarts=True
    ),
}
SLOTS = {export: 0, export_two: 0, reseal: 1, close_and_renew: 2}  # that each program is lent
PINS = {keep_reading: 0, keep_reading_the_second: 1}  # that each begins with


def explorer_of(story, without=None):
    programs, _, blocks, restarts = STORIES[story]
    loans = {SLOTS[does]: name for name, does in programs.items() if does in SLOTS}
    sealed = 0 not in loans  # the other stories begin where a loan ends
    memory = {("slot", s): LENT for s in range(3)} | {("body", s): Body("stale") for s in range(3)}
    memory |= {("slot", 0): OPEN, ("body", 0): Body(FIRST, blocks)} if sealed else {}
    memory |= {("ring", name): () for name in programs} | {"forked": None}
    memory |= {("read", name): 0 for name in programs if restarts}
    for block in blocks:
        memory |= {("block", block): Block(OPEN if sealed else LENT)}
        memory |= {("importers", block): frozenset(), ("data", block): FIRST if sealed else None}
        memory |= {("pin", name, block): PINS.get(does) == block for name, does in programs.items()}
    setting = Setting(tuple(programs), blocks, loans, story == "close", restarts, without)
    index = Index(
        areas=tuple((name, 0) for name in programs),
        lent=frozenset(loans),
        handles=frozenset({(0, blocks)} if sealed else ()),
        live=frozenset(blocks),
        may_revoke=not sealed,
    )

    def audit(index, results):
        assert results.count("took") <= 1, "a handle was taken twice"
        dead = {name for name, result in zip(programs, results, strict=True) if result == "killed"}
        if "unborn" in results:  # the parent closes the socket of a child that never came
            dead.add("child")
        return Worker(index, setting).audit(range(3), dead)

    def run(name):
        return programs[name](Client(name, without))

    return Explorer(
        memory,
        [("data", block) for block in blocks],
        {name: partial(run, name) for name in programs},
        lambda index: Worker(index, setting).turn(),
        index,
        audit,
        Index(must_recover=True) if restarts else None,
    )


@pytest.mark.parametrize("story", STORIES)
def test_every_order_is_safe(story):
    endings = explorer_of(story).run()
    assert endings >= STORIES[story].endings
    killed = {ending.index("killed") for ending in endings if "killed" in ending}
    assert len(killed) == len(STORIES[story].programs)


@pytest.mark.parametrize(
    ("without", "story", "harm"),
    [
        ("the fence after a pin", "close", "data"),
        ("the re-read after a pin", "close", "data"),
        ("the fence before a scan", "close", "data"),
        ("the fence before a descriptor", "close", "a view of the next tenant's data"),
        ("an unpin's release", "close", "races with a read"),
        ("an unpin's event", "close", "a block has leaked"),
        ("the rescan after a death", "close", "has leaked"),
        ("a seal's release", "loan", "a view of stale data"),
        ("the compare-and-swap in a revoke", "loan", "data|freed"),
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
        ("counting every block of a handle", "loan of two", "lost its data|freed"),
        ("pinning every block before the re-read", "close of two", "data"),
        ("unpinning every block after a miss", "close of two", "a block has leaked"),
        ("scanning every block of a closed handle", "close of two", "a block has leaked"),
        ("taking over every block", "item of two", "data"),
        ("revoking loans at recovery", "restart in a loan", "data|freed"),
        ("reading every slot at recovery", "restart in a loan", "lost its data|freed"),
        ("the scan after recovery", "restart in a take", "a block has leaked"),
    ],
)
def test_each_safeguard_is_needed(without, story, harm):
    with pytest.raises(Violation, match=f"^[^\n]*({harm})"):
        explorer_of(story, without).run()
