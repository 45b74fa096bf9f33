"""The handle table's steps, for one block, as `native/core` and `native/worker` take them.

Each method is named for the function that it follows. `without` is one safeguard to leave out.
"""

from typing import NamedTuple

from tests.model.explorer import (
    FENCE,
    RELEASE_FENCE,
    Again,
    choose,
    load,
    read,
    store,
    swap,
    update,
    write,
)

FREE, LENT, OPEN, CLOSED = "free", "lent", "open", "closed"
RELEASED = "released"  # a note. Any other is a slot's number.
NEXT_TENANT = "the next tenant's"


class Block(NamedTuple):
    state: str
    generation: int = 1
    renewable: bool = True


class Client:
    def __init__(self, name, without):
        self.name, self.without, self.notes = name, without, ()

    def post(self, note):
        self.notes += (note,)
        yield store(("ring", self.name), self.notes)

    def mark(self):
        yield update(("pin", self.name), lambda _: True)
        if self.without != "the fence after a pin":
            yield FENCE

    def unmark(self):
        yield update(("pin", self.name), lambda _: False, self.without == "an unpin's release")
        if self.without != "an unpin's note":
            yield from self.post(RELEASED)

    def claim(self):
        yield from self.mark()
        if (yield swap("block", Block(LENT), Block(OPEN))) == Block(LENT):
            return True
        yield from self.unmark()
        return False

    def forbid_renewal(self):
        if self.without != "forbidding renewal":
            yield update("block", lambda block: block._replace(renewable=False))

    def seal(self, slot, content, first=True):
        yield RELEASE_FENCE
        yield store(("body", slot), content, relaxed=True)
        if not first:
            yield from self.forbid_renewal()
        yield store(("slot", slot), OPEN, relaxed=self.without == "a seal's release")
        yield from self.post(slot)

    def open(self, slot, aliases=False):
        """What the handle's descriptor says that the block holds, or None."""
        if (yield load(("slot", slot))) != OPEN:
            return None
        content = yield load(("body", slot), relaxed=True)
        if self.without != "the importer's bit":
            yield update("importers", lambda names: names | {self.name})
        if aliases:
            yield from self.forbid_renewal()
        yield from self.mark()
        if self.without != "the re-read after a pin" and (yield load(("slot", slot))) != OPEN:
            yield from self.unmark()
            return None
        return content

    def use(self, content):
        found = yield read("data")
        assert found == content, f"a view of {content} data shows {found}"

    def close(self, slot):
        if (yield swap(("slot", slot), OPEN, CLOSED)) != OPEN:
            return False
        yield from self.post(slot)
        return True

    def renew(self, slot):
        if (yield load("block")) != Block(OPEN) or (yield load(("slot", slot))) == OPEN:
            return False
        if self.without != "the fence before renewing":
            yield FENCE
        for name in sorted((yield load("importers")) - {self.name}):
            if (yield load(("pin", name))):
                return False
        yield from self.mark()
        if (yield swap("block", Block(OPEN), Block(OPEN, 2))) == Block(OPEN):
            return True
        yield from self.unmark()
        return False

    def take_over(self, holder):
        if self.without != "the fence before taking over":
            yield FENCE
        if (
            holder
            and self.without != "the look at the sender's pin"
            and (yield load(("pin", holder)))
        ):
            return False
        return (yield load("block")).renewable

    def before_fork(self, child):
        yield from self.forbid_renewal()
        yield update(("pin", child), lambda _: True)


class Ledger(NamedTuple):
    """All that the worker remembers."""

    boards: tuple  # oldest first: each one's name, and how many of its notes have been read
    lent: frozenset  # each slot's number and board
    handles: frozenset = frozenset()
    live: bool = True
    suspect: bool = False
    may_revoke: bool = False
    reuses_slots: bool = False


class Worker:
    def __init__(self, ledger, without):
        self.ledger, self.without = ledger, without

    def set(self, **changes):
        self.ledger = self.ledger._replace(**changes)

    def turn(self):
        """One pass of its loop."""
        ledger = self.ledger
        job = yield choose("settle", *["revoke"] * ledger.may_revoke, *dict(ledger.boards))
        if job == "settle":
            yield from self.settle()
        elif job == "revoke":
            self.set(may_revoke=False)
            yield from self.revoke_block()
        elif (yield load(("dead", job))):
            yield from self.close_board(job)
        return Again(self.ledger)

    def settle(self):
        yield from self.drain()
        if word := (yield from self.scan()):
            if self.without != "the second drain":
                yield from self.drain()
            yield from self.reclaim(word)

    def suspect(self):
        if self.ledger.live and not self.ledger.handles:
            self.set(suspect=True)

    def drain(self):
        boards, notes = [], []
        for name, done in self.ledger.boards:
            ring = yield load(("ring", name))
            boards.append((name, len(ring)))
            notes += ring[done:]
        self.set(boards=tuple(boards))
        for slot in dict.fromkeys(note for note in notes if note != RELEASED):
            yield from self.reconcile(slot)
        if RELEASED in notes:
            self.suspect()

    def reconcile(self, slot):
        if (state := (yield load(("slot", slot)))) not in (OPEN, CLOSED):
            return
        lent = frozenset(loan for loan in self.ledger.lent if loan[0] != slot)
        assert self.ledger.live, "a handle names a block that has been freed"
        self.set(lent=lent, handles=self.ledger.handles | {slot})
        if state == CLOSED:
            self.set(handles=self.ledger.handles - {slot})
            self.suspect()
            yield store(("slot", slot), FREE)  # or any later generation
            if self.ledger.reuses_slots:
                if self.without != "the fence before a descriptor":
                    yield RELEASE_FENCE
                yield store(("body", slot), NEXT_TENANT, relaxed=True)

    def scan(self):
        suspect = self.ledger.suspect
        self.set(suspect=False)
        if not suspect or self.ledger.handles or (word := (yield load("block"))).state == LENT:
            return None
        if self.without != "the fence before a scan":
            yield FENCE
        order = -1 if self.without == "the order of a scan" else 1
        for name, _ in self.ledger.boards[::order]:
            if (yield load(("pin", name))):
                return None
        return word

    def reclaim(self, word):
        if self.ledger.handles or self.ledger.suspect:
            return
        if self.without == "the re-read before freeing":
            yield update("block", lambda _: Block(FREE))
        elif (yield swap("block", word, Block(FREE))) != word:
            return
        self.set(live=False)
        yield write("data", NEXT_TENANT)

    def revoke_block(self):
        if self.without == "the swap in a revoke":
            if (yield load("block")) == Block(LENT):
                yield update("block", lambda _: Block(FREE))
                self.set(live=False)
                yield write("data", NEXT_TENANT)
        else:
            yield swap("block", Block(LENT), Block(FREE))
        self.suspect()

    def close_board(self, name):
        yield from self.drain()
        if self.without != "the look at a dead client's slots":
            for slot, board in sorted(self.ledger.lent):
                if board == name:
                    yield from self.reconcile(slot)
        if name == "producer":
            yield from self.revoke_block()
        self.set(boards=tuple(board for board in self.ledger.boards if board[0] != name))
        yield update(("pin", name), lambda _: False)
        if self.without != "the rescan after a death":
            for slot in sorted({*self.ledger.handles, *dict(self.ledger.lent)}):
                if (yield load(("slot", slot))) == CLOSED:
                    yield from self.reconcile(slot)
        self.suspect()

    def audit(self, slots, dead):
        """With nobody at work, the block is kept exactly if a handle is open on it."""
        for name in dead & dict(self.ledger.boards).keys():
            yield from self.close_board(name)
        for _ in range(2):
            yield from self.settle()
        held = False
        for slot in slots:
            state = yield load(("slot", slot))
            assert state != CLOSED, "a slot has leaked"
            if state == OPEN:
                held, content = True, (yield load(("body", slot)))
                found = yield read("data")
                assert found == content, "an open handle has lost its data"
        assert self.ledger.live == held, "the block has leaked"
