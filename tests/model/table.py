"""The handle table's steps, as `native/session` and `native/store` take them.

Each method is named for the function that it follows. `without` is one safeguard to leave out.
"""

from typing import NamedTuple

from tests.model.explorer import (
    FENCE,
    RELEASE_FENCE,
    Again,
    cas,
    choose,
    load,
    read,
    store,
    update,
    write,
)

FREE, LENT, OPEN, CLOSED = "free", "lent", "open", "closed"
SEALED, RELEASED = "sealed or closed", "released"  # an event is about a slot, or about a block
NEXT_TENANT = "the next tenant's"


class Block(NamedTuple):
    state: str
    generation: int = 1
    renewable: bool = True


class Body(NamedTuple):
    """A slot's: what its blocks hold, and which they are."""

    content: str
    blocks: tuple = (0,)


class Client:
    def __init__(self, name, without):
        self.name, self.without, self.events = name, without, ()

    def write_event(self, *event):
        self.events += (event,)
        yield store(("ring", self.name), self.events)

    def pin(self, blocks):
        is_late = self.without == "pinning every block before the re-read"
        for block in blocks[:1] if is_late else blocks:
            yield update(("pin", self.name, block), lambda _: True)
        if self.without != "the fence after a pin":
            yield FENCE

    def unpin(self, blocks):
        for block in blocks:
            is_relaxed = self.without == "an unpin's release"
            yield update(("pin", self.name, block), lambda _: False, is_relaxed)
            if self.without != "an unpin's event":
                yield from self.write_event(RELEASED, block)

    def claim(self, block):
        yield from self.pin([block])
        if (yield cas(("block", block), Block(LENT), Block(OPEN))) == Block(LENT):
            return True
        yield from self.unpin([block])
        return False

    def forbid_renewal(self, blocks):
        for block in () if self.without == "forbidding renewal" else blocks:
            yield update(("block", block), lambda state: state._replace(renewable=False))

    def seal(self, slot, body, first=True):
        yield RELEASE_FENCE
        yield store(("body", slot), body, relaxed=True)
        if not first:
            yield from self.forbid_renewal(body.blocks)
        yield store(("slot", slot), OPEN, relaxed=self.without == "a seal's release")
        yield from self.write_event(SEALED, slot)

    def open(self, slot, aliases=False):
        """The handle's body, with all its blocks pinned, or None."""
        if (yield load(("slot", slot))) != OPEN:
            return None
        body = yield load(("body", slot), relaxed=True)
        for block in () if self.without == "the importer's bit" else body.blocks:
            yield update(("importers", block), lambda names: names | {self.name})
        if aliases:
            yield from self.forbid_renewal(body.blocks)
        yield from self.pin(body.blocks)
        if self.without != "the re-read after a pin" and (yield load(("slot", slot))) != OPEN:
            is_partial = self.without == "unpinning every block after a miss"
            yield from self.unpin(body.blocks[:1] if is_partial else body.blocks)
            return None
        if self.without == "pinning every block before the re-read":
            yield from self.pin(body.blocks[1:])
        return body

    def use(self, body):
        for block in body.blocks:
            found = yield read(("data", block))
            assert found == body.content, f"a view of {body.content} data shows {found}"

    def close(self, slot):
        if (yield cas(("slot", slot), OPEN, CLOSED)) != OPEN:
            return False
        yield from self.write_event(SEALED, slot)
        return True

    def renew(self, slot, block):
        if (yield load(("block", block))) != Block(OPEN) or (yield load(("slot", slot))) == OPEN:
            return False
        if self.without != "the fence before renewing":
            yield FENCE
        for name in sorted((yield load(("importers", block))) - {self.name}):
            if (yield load(("pin", name, block))):
                return False
        yield from self.pin([block])
        if (yield cas(("block", block), Block(OPEN), Block(OPEN, 2))) == Block(OPEN):
            return True
        yield from self.unpin([block])
        return False

    def take_over(self, blocks, holder):
        if self.without != "the fence before taking over":
            yield FENCE
        if self.without == "the look at the sender's pin":
            holder = None
        for block in blocks[:1] if self.without == "taking over every block" else blocks:
            if holder and (yield load(("pin", holder, block))):
                return False
            if not (yield load(("block", block))).renewable:
                return False
        return True

    def before_fork(self, child, blocks):
        yield from self.forbid_renewal(blocks)
        for block in blocks:
            yield update(("pin", child, block), lambda _: True)


class Setting(NamedTuple):
    """What does not change in a story."""

    clients: tuple  # oldest first
    blocks: tuple
    loans: dict  # whose each lent slot is
    reuses_slots: bool
    restarts: bool
    without: str | None


class Index(NamedTuple):
    """All that the worker remembers. A successor starts with none of it."""

    areas: tuple = ()  # oldest first: each one's name, and how many of its events have been read
    lent: frozenset = frozenset()  # slots
    handles: frozenset = frozenset()  # each one's slot and blocks
    live: frozenset = frozenset()  # blocks
    to_scan: frozenset = frozenset()
    may_revoke: bool = False
    must_recover: bool = False


class Worker:
    def __init__(self, index, setting):
        self.index, self.setting, self.without = index, setting, setting.without

    def set(self, **changes):
        self.index = self.index._replace(**changes)

    def turn(self):
        """One pass of its loop."""
        index = self.index
        if index.must_recover:
            yield from self.recover()
            return Again(self.index)
        job = yield choose("poll", *["revoke"] * index.may_revoke, *dict(index.areas))
        if job == "poll":
            yield from self.poll()
        elif job == "revoke":
            self.set(may_revoke=False)
            yield from self.revoke_block(self.setting.blocks[-1])
        elif (yield load(("dead", job))):
            yield from self.close_area(job)
        return Again(self.index)

    def poll(self):
        yield from self.drain()
        if candidates := (yield from self.scan()):
            if self.without != "the second drain":
                yield from self.drain()
            for block, state in candidates.items():
                yield from self.reclaim(block, state)

    def unheld(self, blocks):
        """Those that are live, and that no handle lists."""
        most = 1 if self.without == "counting every block of a handle" else None
        held = {block for _, own in self.index.handles for block in own[:most]}
        return (self.index.live & {*blocks}) - held

    def scan_later(self, blocks):
        self.set(to_scan=self.index.to_scan | self.unheld(blocks))

    def drain(self):
        areas, events = [], []
        for name, done in self.index.areas:
            ring = yield load(("ring", name))
            areas.append((name, len(ring)))
            events += ring[done:]
            if self.setting.restarts and ring[done:]:  # so a successor never sees these events
                yield store(("read", name), len(ring))
        self.set(areas=tuple(areas))
        for slot in dict.fromkeys(slot for kind, slot in events if kind == SEALED):
            yield from self.reconcile(slot)
        self.scan_later(block for kind, block in events if kind == RELEASED)

    def reconcile(self, slot):
        if (state := (yield load(("slot", slot)))) not in (OPEN, CLOSED):
            return
        blocks = (yield load(("body", slot), relaxed=True)).blocks
        assert self.index.live >= {*blocks}, "a handle names a block that has been freed"
        self.set(lent=self.index.lent - {slot}, handles=self.index.handles | {(slot, blocks)})
        if state == CLOSED:
            self.set(handles=self.index.handles - {(slot, blocks)})
            is_partial = self.without == "scanning every block of a closed handle"
            self.scan_later(blocks[:1] if is_partial else blocks)
            yield store(("slot", slot), FREE)  # or any later generation
            if self.setting.reuses_slots:
                if self.without != "the fence before a descriptor":
                    yield RELEASE_FENCE
                yield store(("body", slot), Body(NEXT_TENANT), relaxed=True)

    def scan(self):
        """The state of each block that has no handle, no loan and no pin."""
        blocks, found = sorted(self.unheld(self.index.to_scan)), {}
        self.set(to_scan=frozenset())
        for block in blocks:
            if (state := (yield load(("block", block)))).state != LENT:
                found[block] = state
        if found and self.without != "the fence before a scan":
            yield FENCE
        order = -1 if self.without == "the order of a scan" else 1
        for block in list(found):
            for name, _ in self.index.areas[::order]:
                if (yield load(("pin", name, block))):
                    del found[block]
                    break
        return found

    def reclaim(self, block, state):
        if not self.unheld([block]) or block in self.index.to_scan:
            return
        if self.without == "the re-read before freeing":
            yield update(("block", block), lambda _: Block(FREE))
        elif (yield cas(("block", block), state, Block(FREE))) != state:
            return
        yield from self.reuse(block)

    def reuse(self, block):
        self.set(live=self.index.live - {block})
        yield write(("data", block), NEXT_TENANT)

    def revoke_block(self, block):
        if self.without != "the compare-and-swap in a revoke":
            yield cas(("block", block), Block(LENT), Block(FREE))
        elif (yield load(("block", block))) == Block(LENT):
            yield update(("block", block), lambda _: Block(FREE))
            yield from self.reuse(block)
        self.scan_later([block])

    def close_area(self, name):
        blocks = self.setting.blocks
        yield from self.drain()
        if self.without != "the look at a dead client's slots":
            for slot in sorted(self.index.lent):
                if self.setting.loans.get(slot) == name:
                    yield from self.reconcile(slot)
        for block in blocks if name == "producer" else ():
            yield from self.revoke_block(block)
        self.set(areas=tuple(area for area in self.index.areas if area[0] != name))
        for block in blocks:
            yield update(("pin", name, block), lambda _: False)
        if self.without != "the rescan after a death":
            for slot in sorted({*dict(self.index.handles), *self.index.lent}):
                if (yield load(("slot", slot))) == CLOSED:
                    yield from self.reconcile(slot)
        self.scan_later(blocks)

    def recover(self):
        """Rebuilds the index from the table, while the clients go on using that."""
        areas, blocks = [], self.setting.blocks
        for name in self.setting.clients:  # a dead one's area is closed again
            areas.append((name, (yield load(("read", name)))))
        self.index = Index(tuple(areas), frozenset(self.setting.loans), live=frozenset(blocks))
        for block in blocks:
            if self.without != "revoking loans at recovery":
                yield cas(("block", block), Block(LENT), Block(FREE))
            if (yield load(("block", block))).state != OPEN:
                yield from self.reuse(block)
        if self.without != "reading every slot at recovery":
            for slot in sorted({0, *self.setting.loans}):
                yield from self.reconcile(slot)
        if self.without != "the scan after recovery":
            self.scan_later(blocks)

    def audit(self, slots, dead):
        """With nobody at work, a block is kept exactly if an open handle lists it."""
        if self.index.must_recover:
            yield from self.recover()
        for name in dead & dict(self.index.areas).keys():
            yield from self.close_area(name)
        for _ in range(2):
            yield from self.poll()
        held = set()
        for slot in slots:
            state = yield load(("slot", slot))
            assert state != CLOSED, "a slot has leaked"
            if state == OPEN:
                content, blocks = yield load(("body", slot))
                held |= {*blocks}
                for block in blocks:
                    found = yield read(("data", block))
                    assert found == content, "an open handle has lost its data"
        assert self.index.live == held, "a block has leaked"
