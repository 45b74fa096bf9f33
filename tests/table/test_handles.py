"""The table and the allocator, driven step by step with no worker process and a made-up clock."""

import socket

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import bridge
from bridge import _native
from bridge.descriptor import Layout, encode
from bridge.table.deadlines import Deadlines
from bridge.worker.store import Store
from bridge.worker.waits import NoRoom

LAYOUT = encode(Layout("dlpack", "uint8", (1,), 1))
ORPHAN_TTL_S = 10


def new_store(**options):
    return Store(
        1 << 20, ORPHAN_TTL_S, lambda: 1 << 40, **{"entries": 4096, "boards": 8, **options}
    )


class Local:
    """An attached client, less the requests."""

    def __init__(self, store, session):
        self.store, self.session, self.board = store, session, store.table.open_board()
        store.table.add_producer(session)
        near, self.far = socket.socketpair()
        with near:
            segments = store.keeper.control_fd, store.keeper.arena_fd
            self.table = _native.attach(*segments, near.fileno(), self.board, session, "", b"")

    def __del__(self):
        if hasattr(self, "far"):
            self.far.close()

    def borrow(self, size):
        return self.table.claim(self.store.lend(self.board, size, 0)[0])

    def seal(self, region, details=b"", ttl_s=-1):
        slots = self.store.table.lend_slots(self.board, _native.slots_for(len(LAYOUT + details)))
        self.table.seal(region, (slots, LAYOUT, details, ttl_s, self.session, 0, 0, ""))
        return slots[0]


class Lifetimes(RuleBasedStateMachine):
    """A block is in use exactly while the model says that something holds it."""

    def __init__(self):
        super().__init__()
        self.store, self.now, self.stamp = new_store(), 0.0, 0
        self.clients = [Local(self.store, session) for session in (1, 2, 3)]
        self.regions = []  # (client, region, block), a block being (stamp, size)
        self.handles = {}  # handle -> [block, details, producer, deadline]
        self.closed = []

    @rule(who=st.integers(0, 2), size=st.sampled_from([64, 192, 4096, 65536, 300_032]))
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
        self.store.table.close_board(dead.board, self.now)
        self.store.table.remove_producer(dead.session, self.now)
        for entry in self.handles.values():
            if entry[2] is dead:
                entry[3] = min(entry[3], self.now + ORPHAN_TTL_S)
        self.clients[who] = Local(self.store, dead.session + 3)

    @rule(seconds=st.sampled_from([0, 3, 8]))
    def settle(self, seconds):
        self.store.settle(self.now, False)
        self.now += seconds
        for handle, _ in self.store.table.deadlines.pop_due(self.now):
            assert self.store.close(handle, self.now)
        self.handles = {h: entry for h, entry in self.handles.items() if entry[3] > self.now}
        self.store.settle(self.now, False)
        self.store.trim(self.now + 100)
        self.store.recount()
        assert set(self.store.table) == set(self.handles)
        held = {entry[2] for entry in self.regions} | {e[0] for e in self.handles.values()}
        assert self.store.allocator.used_bytes == sum(size for _, size in held)

    @invariant()
    def nothing_held_changes(self):
        for _, region, (stamp, size) in self.regions:
            assert bytes(region) == bytes([stamp % 256]) * size

    @invariant()
    def closed_stays_closed(self):
        assert not any(self.clients[0].table.open(handle) for handle in self.closed)


TestLifetimes = Lifetimes.TestCase
TestLifetimes.settings = settings(max_examples=150, stateful_step_count=60)


class Interrupted:
    """A keeper that lets a client act just before the boards are scanned."""

    def __init__(self, keeper, action):
        self.keeper, self.actions = keeper, [action]

    def __getattr__(self, name):
        return getattr(self.keeper, name)

    def unpinned(self, blocks):
        while self.actions:
            self.actions.pop()()
        return self.keeper.unpinned(blocks)


@pytest.mark.parametrize("closed_again", [False, True])
def test_a_handle_sealed_during_a_reclaim_keeps_its_block(closed_again):
    store = new_store()
    client = Local(store, 1)
    held = [client.borrow(64)]
    client.table.close(client.seal(held[0]), 0)

    def reseal_and_unpin():
        held.append(client.seal(held.pop()))

    def import_and_close():
        held.append(client.table.open(handle := held.pop()))
        client.table.close(handle, 0)

    keeper = store.table._keeper = Interrupted(store.keeper, reseal_and_unpin)
    if closed_again:  # after the scan, and before the notes are read
        scan = keeper.unpinned
        keeper.unpinned = lambda blocks: (scan(blocks), import_and_close())[0]
    assert store.settle(0, False).freed == []
    store.table._keeper = store.keeper
    store.settle(0, False)
    assert store.allocator.used_bytes == 64
    store.recount()


def test_a_close_whose_note_never_comes_is_found():
    store = new_store()
    client = Local(store, 1)
    handle = client.seal(client.borrow(64))
    store.settle(0, False)
    client.table.close(handle, 0)
    store.keeper.drain(False)  # as if it were stopped between the swap and the note
    assert store.settle(0, False).freed == []
    store.table.rescan(0)
    assert store.settle(0, False).freed == [(0, 64)]


def test_a_revoked_loan_cannot_be_claimed_and_a_claimed_one_stays():
    store = new_store()
    client = Local(store, 1)
    (lost, _), (kept, _) = (store.lend(client.board, 64, 0) for _ in range(2))
    region = client.table.claim(kept)
    store.table.revoke_block(lost)
    store.table.revoke_block(kept)
    assert store.settle(0, False).freed == [(0, 64)]
    store.lend(client.board, 64, 0)  # the same entry, with a new generation
    assert client.table.claim(lost) is None
    assert region.size == 64


def test_a_full_table_is_an_error_that_loses_nothing():
    store = new_store(entries=2, boards=2)
    client = Local(store, 1)
    regions = [client.borrow(64), client.borrow(64)]
    for call, what in (
        (lambda: client.borrow(64), "2 blocks"),
        (lambda: store.table.lend_slots(client.board, 3), "2 handles"),
        (store.table.open_board, "2 attached clients"),
    ):
        with pytest.raises(bridge.CapacityExceeded, match=what):
            call()
    store.recount()
    assert store.allocator.used_bytes == 64 * len(regions)


def test_a_recount_notices_a_wrong_total():
    store = new_store()
    store.allocator.used_bytes += 64
    with pytest.raises(AssertionError):
        store.recount()


def test_deadlines_keep_the_earliest_and_do_not_pile_up():
    deadlines = Deadlines()
    for when, reason in ((5, "expired"), (9, "orphaned")):
        deadlines.add(1, when, reason)
    for handle in range(2, 10_000):
        deadlines.add(handle, 1e9, "expired")
        deadlines.discard(handle)
    assert len(deadlines._heap) < 100
    assert (deadlines.pop_due(4), deadlines.pop_due(1e10)) == ([], [(1, "expired")])
