"""The table and the allocator, driven step by step with no worker process and a made-up clock."""

import os
import socket
from contextlib import suppress

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import bridge
from bridge import _native
from bridge.descriptor import Layout, encode
from bridge.worker.store import Store
from bridge.worker.waits import NoRoom

LAYOUT = encode(Layout("dlpack", "uint8", (1,), 1))
ORPHAN_TTL_S = 10


def new_store(segments=None, entries=16384, boards=8):
    segments = segments or _native.Segments(int.from_bytes(os.urandom(8)), entries, boards, 1 << 20)
    store = Store(segments, 1 << 20, ORPHAN_TTL_S, lambda: 1 << 40)
    store.segments = segments
    return store


class Local:
    """An attached client, less the requests."""

    def __init__(self, store, session):
        self.store, self.session, self.board = store, session, store.table.open_board()
        store.table.add_producer(session)
        near, self.far = socket.socketpair()
        with near:
            segments = store.segments.fds
            self.table = _native.attach(*segments, near.fileno(), self.board, session, "", b"")

    def __del__(self):
        if hasattr(self, "far"):
            self.far.close()

    def borrow(self, size):
        """Renewed, or from a shelf, or else by request."""
        if region := self.table.borrow(size, False):
            return region
        block = self.store.lend(self.board, size, 0)
        self.store.advance.asked_for_block(self.board, size, 0)
        return self.table.claim(block, size, False)

    def seal(self, region, details=b"", ttl_s=-1):
        sealing = (LAYOUT, details, ttl_s, 0, 0, 0, "", False)
        with suppress(_native.NoSlots):
            return self.table.seal(region, sealing)
        count = _native.slots_for(len(LAYOUT + details))
        self.table.add_slots(self.store.lend_slots(self.board, count, 0))
        return self.table.seal(region, sealing)


class Lifetimes(RuleBasedStateMachine):
    """A block is in use exactly while the model says that something holds it."""

    def __init__(self):
        super().__init__()
        self.store, self.now, self.stamp = new_store(), 0.0, 0
        self.clients = [Local(self.store, session) for session in (1, 2, 3)]
        self.regions = []  # (client, region, block), a block being (stamp, size)
        self.handles = {}  # handle -> [block, details, producer, deadline]
        self.closed = []

    @rule(who=st.integers(0, 2), size=st.sampled_from([64, 192, 2560, 4096, 65536, 300_032]))
    def borrow(self, who, size):
        try:
            region = self.clients[who].borrow(size)
        except NoRoom:
            return
        self.stamp += 1
        memoryview(region)[:] = bytes([self.stamp % 256]) * size
        self.regions.append((self.clients[who], region, (self.stamp, size)))

    @precondition(lambda self: self.regions)
    @rule(
        pick=st.integers(0, 99), length=st.sampled_from([0, 150, 700]), ttl=st.sampled_from([-1, 5])
    )
    def seal(self, pick, length, ttl):
        client, region, block = self.regions[pick % len(self.regions)]
        details = bytes([pick]) * length
        deadline = self.now + ttl if ttl >= 0 else float("inf")
        self.handles[client.seal(region, details, ttl)] = [block, details, client, deadline]

    @precondition(lambda self: self.handles)
    @rule(who=st.integers(0, 2), pick=st.integers(0, 99))
    def open(self, who, pick):
        handle = list(self.handles)[pick % len(self.handles)]
        region, layout, details = self.clients[who].table.open(handle)
        assert (layout, details) == (LAYOUT, self.handles[handle][1])
        self.regions.append((self.clients[who], region, self.handles[handle][0]))

    @precondition(lambda self: self.handles)
    @rule(who=st.integers(0, 2), pick=st.integers(0, 99))
    def close(self, who, pick):
        handle = list(self.handles)[pick % len(self.handles)]
        assert self.clients[who].table.close(handle, 0)
        del self.handles[handle]
        self.closed.append(handle)

    @precondition(lambda self: self.regions)
    @rule(pick=st.integers(0, 99))
    def release(self, pick):
        del self.regions[pick % len(self.regions)]

    @rule(who=st.integers(0, 2))
    def die(self, who):
        """With its notes unread, and a loan and a slot unused."""
        dead = self.clients[who]
        self.store.table.lend_slots(dead.board, 1)
        if self.store.allocator.find(64):
            self.store.lend(dead.board, 64, self.now)
        self.regions = [entry for entry in self.regions if entry[0] is not dead]
        self.store.advance.forget(dead.board, self.now)
        self.store.table.close_board(dead.board, self.now)
        self.store.table.remove_producer(dead.session, self.now)
        for entry in self.handles.values():
            if entry[2] is dead:
                entry[3] = min(entry[3], self.now + ORPHAN_TTL_S)
        self.clients[who] = Local(self.store, dead.session + 3)

    @rule(who=st.integers(0, 2), size=st.sampled_from([1024, 4096]))
    def stock_a_shelf(self, who, size):
        self.store.stock.supply_blocks(self.clients[who].board, 7, size, 3)
        self.store.restock(self.now)

    @rule()
    def crash(self):
        """A new worker takes over, with notes unread, loans out and a slot of its own in hand."""
        self.store.table.lend_slots(0, 1)
        with suppress(NoRoom):
            self.store.lend(self.clients[0].board, 64, self.now)
        self.store.catch_up(self.now)  # so that the model knows each deadline
        self.store = new_store(self.store.segments)
        for client in self.clients:
            client.store = self.store
            self.store.table.add_producer(client.session)
        self.store.recover([client.board for client in self.clients], self.now)

    @rule()
    def recall(self):
        self.store.stock.recall(self.now)

    @precondition(lambda self: self.regions)
    @rule(who=st.integers(0, 2), pick=st.integers(0, 99), keep=st.booleans())
    def hand_off_and_borrow_again(self, who, pick, keep):
        """The steps that lead to a renewal, which chance alone would seldom line up."""
        client, _, (_, size) = self.regions[pick % len(self.regions)]
        self.seal(pick, 0, -1)
        self.release(pick)
        self.open(who, len(self.handles) - 1)
        self.close(who, len(self.handles) - 1)
        if not keep:
            self.regions.pop()
        self.borrow(self.clients.index(client), size)

    @rule(seconds=st.sampled_from([0, 3, 8]))
    def settle(self, seconds):
        self.store.settle(self.now, False)
        self.now += seconds
        for handle, _ in self.store.table.pop_due(self.now):
            assert self.store.discard(handle)
            self.store.table.reconcile(handle, self.now)
        self.handles = {h: entry for h, entry in self.handles.items() if entry[3] > self.now}
        self.store.settle(self.now, False)
        self.store.trim(self.now + 100)
        self.store.table.recount()
        assert set(self.store.table.handles_after(0, 1 << 20)) == set(self.handles)
        held = {entry[2] for entry in self.regions} | {e[0] for e in self.handles.values()}
        assert self.store.used_bytes(self.now) == sum(size for _, size in held)

    @invariant()
    def nothing_held_changes(self):
        for _, region, (stamp, size) in self.regions:
            assert bytes(region) == bytes([stamp % 256]) * size

    @invariant()
    def closed_stays_closed(self):
        assert not any(self.clients[0].table.open(handle) for handle in self.closed)


TestLifetimes = Lifetimes.TestCase
TestLifetimes.settings = settings(max_examples=150, stateful_step_count=60)


@pytest.mark.parametrize("closed_again", [False, True])
def test_a_handle_sealed_during_a_reclaim_keeps_its_block(closed_again):
    store = new_store()
    client, table = Local(store, 1), store.table
    region = client.borrow(64)
    client.table.close(client.seal(region), 0)
    table.drain(0, False)
    handle = client.seal(region)
    del region
    assert table.scan()
    if closed_again:  # after the scan, and before the notes are read
        held = client.table.open(handle)
        assert held and client.table.close(handle, 0)
    table.drain(0, False)
    assert table.reclaim(0) == []
    store.settle(0, False)
    assert store.allocator.used_bytes == 64
    table.recount()


def test_a_block_renewed_during_a_reclaim_stays():
    store = new_store()
    client, table = Local(store, 1), store.table
    address = client.borrow(64).address
    table.drain(0, False)
    assert table.scan()
    renewed = client.table.borrow(64, False)
    table.drain(0, False)
    assert (table.reclaim(0), renewed.address) == ([], address)
    del renewed
    assert store.settle(0, False).freed == [(0, 64)]
    assert client.table.borrow(64, False) is None


def test_only_a_block_that_nothing_holds_is_renewed():
    store = new_store(boards=80)
    producer = Local(store, 1)
    for _ in range(70):  # so that the reader's bit among the importers is another board's too
        store.table.open_board()
    reader = Local(store, 2)
    region = producer.borrow(64)
    address, handle = region.address, producer.seal(region)
    del region
    assert producer.table.borrow(64, False) is None, "its handle is open"
    view, *_ = reader.table.open(handle)
    reader.table.close(handle, 0)
    assert producer.table.borrow(64, False) is None, "it is pinned"
    del view
    store.keeper.want_room(True)
    assert producer.table.borrow(64, False) is None, "an export is waiting for room"
    store.keeper.want_room(False)
    region = producer.table.borrow(64, False)
    assert region.address == address

    view, *_ = reader.table.open(handle := producer.seal(region))
    reader.table.close(handle, 0)
    reader.seal(view)
    del region, view
    assert producer.table.borrow(64, False) is None, "it has a second handle"


def test_a_close_whose_note_never_comes_is_found():
    store = new_store()
    client = Local(store, 1)
    handle = client.seal(client.borrow(64))
    store.settle(0, False)
    client.table.close(handle, 0)
    store.keeper.discard_notes()  # as if it were stopped between the swap and the note
    assert store.settle(0, False).freed == []
    store.table.rescan(0)
    assert store.settle(0, False).freed == [(0, 64)]


def test_a_revoked_loan_cannot_be_claimed_and_a_claimed_one_stays():
    store = new_store()
    client = Local(store, 1)
    lost, kept = (store.lend(client.board, 64, 0) for _ in range(2))
    region = client.table.claim(kept, 64, False)
    store.table.revoke_block(lost)
    store.table.revoke_block(kept)
    assert store.settle(0, False).freed == [(0, 64)]
    store.lend(client.board, 64, 0)  # the same entry, with a new generation
    assert client.table.claim(lost, 64, False) is None
    assert region.size == 64


def test_a_full_table_is_an_error_that_loses_nothing():
    store = new_store(entries=2, boards=2)
    client = Local(store, 1)
    regions = [client.borrow(64), client.borrow(64)]
    for call, what in (
        (lambda: client.borrow(64), "2 blocks"),
        (lambda: store.lend_slots(client.board, 3, 0), "2 handles"),
        (store.table.open_board, "2 attached clients"),
    ):
        with pytest.raises(bridge.CapacityExceeded, match=what):
            call()
    store.table.recount()
    assert store.allocator.used_bytes == 64 * len(regions)


def test_shelves_give_way_when_the_table_fills():
    store = new_store(entries=8192)
    idle, busy = Local(store, 1), Local(store, 2)
    store.stock.supply_slots(idle.board)
    store.stock.supply_blocks(idle.board, 0, 64, 100)
    store.restock(0)
    assert (store.table.slots_left, store.table.blocks_left) == (8192 - 32, 8192 - 100)
    assert len(store.lend_slots(busy.board, 8192, 0)) == 8192
    assert len({store.lend(busy.board, 64, 0) for _ in range(8192)}) == 8192


def test_a_recount_notices_a_wrong_total():
    store = new_store()
    store.allocator.take(store.allocator.find(64))
    with pytest.raises(RuntimeError, match="totals"):
        store.table.recount()


def test_deadlines_keep_the_earliest_and_do_not_pile_up():
    store = new_store()
    client = Local(store, 1)
    region = client.borrow(64)
    soon, late = client.seal(region, ttl_s=5), client.seal(region, ttl_s=50)
    for _ in range(1000):
        handle = client.seal(region, ttl_s=1e9)
        store.settle(0, False)
        client.table.close(handle, 0)
    store.settle(0, False)
    store.table.remove_producer(1, 0)
    store.table.recount()
    assert (store.table.pop_due(4), store.table.pop_due(1e10)) == (
        [],
        [(soon, "expired"), (late, "orphaned")],
    )


def test_work_that_grows_with_the_table_comes_in_slices():
    store, count = new_store(entries=1 << 16), 40_000
    client = Local(store, 1)
    region, handles = client.borrow(64), []
    for _ in range(count // 1000):
        handles += [client.seal(region) for _ in range(1000)]
        store.settle(0, False)
    store.table.remove_producer(1, 0)
    assert 0 < sum(store.table.due(handle) == ORPHAN_TTL_S for handle in handles) < count / 2
    while store.unsettled:
        store.settle(5, False)
    assert {store.table.due(handle) for handle in handles} == {ORPHAN_TTL_S}
    slices = list(iter(lambda: store.table.pop_due(ORPHAN_TTL_S), []))
    assert max(map(len, slices)) <= 256 and sum(map(len, slices)) == count


def test_a_death_between_a_close_and_its_note_needs_no_search():
    store = new_store()
    client = Local(store, 1)
    handle = client.seal(client.borrow(64))
    store.settle(0, False)
    client.table.close(handle, 0)
    store.keeper.discard_notes()
    store.table.close_board(client.board, 0)
    assert len(store.table) == 0 and store.settle(0, False).freed == [(0, 64)]
