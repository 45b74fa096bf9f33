"""What the worker tells people about its table."""

import math
from collections import Counter

from bridge._native import SEGMENT_BITS
from bridge.descriptor import make_ref
from bridge.errors import HandleNotFound, handle_not_found
from bridge.ref import Ref
from bridge.sizes import exact_size, short_size
from bridge.telemetry.tally import Tally
from bridge.wire.messages import Activity, Entry, GetActivity, Holder, List, Listing
from bridge.worker.sessions import Sessions
from bridge.worker.store import Store
from bridge.worker.waits import NoRoom

_LISTING_BYTES = 4 << 20  # of labels in one reply
_HOLDERS_NAMED = 5


def ref_of(store: Store, handle: int) -> tuple[Ref, str | None, int]:
    """A sealed handle's ref, its name, and the size of its labels."""
    if (described := store.describe(handle)) is None:
        raise handle_not_found(store.ids.format(handle))
    layout, details, label_bytes = described
    return make_ref(store.ids.format(handle), layout, details), details.name, label_bytes


def listing(store: Store, sessions: Sessions, request: List, now: float) -> Listing:
    after = store.ids.parse(request.after)
    handles = store.table.handles_after(after, request.limit + 1)
    pids = {session.id: sessions.pid_of(session) for session in sessions if session.connected}
    entries: list[Entry] = []
    size = 0
    for handle in handles:
        if len(entries) == request.limit or size > _LISTING_BYTES:
            return Listing(entries, more=True)
        try:
            ref, name, label_bytes = ref_of(store, handle)
        except HandleNotFound:  # it was corrupt
            store.table.reconcile(handle, now)
            continue
        size += label_bytes
        due = store.table.due(handle)
        expires_in_s = None if math.isinf(due) else max(due - now, 0.0)
        entries.append(Entry(ref, pids.get(store.table.producer_of(handle)), expires_in_s, name))
    return Listing(entries, more=bool(entries) and len(handles) > request.limit)


def activity(
    store: Store, sessions: Sessions, tally: Tally, request: GetActivity, now: float
) -> Activity:
    tally.keep(now, request.keep_s, {session.id for session in sessions})
    handles, held = Counter(store.table.handles_by_producer()), Counter[int]()
    for producer, _, size in store.table.bytes_by_producer():
        held[producer] += size
    holders = [
        Holder(
            session.id,
            sessions.pid_of(session),
            any(link.is_remote for link in session.links),
            handles.pop(session.id, 0),
            held.pop(session.id, 0),
            0 if session.board is None else sum(n for _, n in store.table.pinned_by(session.board)),
            *tally.by_session.get(session.id, (0, 0)),
        )
        for session in sessions
    ]
    if handles:
        holders.append(Holder(0, None, False, handles.total(), held.total(), 0, 0, 0))
    totals = (tally.transfers, tally.moved_bytes, tally.copied_bytes)
    return Activity(tally.since_s, now, *totals, tally.latency(), dict(tally.fallbacks), holders)


def shortage(store: Store, sessions: Sessions, no_room: NoRoom) -> str:
    """What was asked, what is free, and who holds the rest."""
    space = no_room.space
    free = max(space.capacity_bytes - space.used_bytes, 0)
    text = (
        f"{no_room}: asked for {exact_size(no_room.size_bytes)}, with {exact_size(free)} free "
        f"of a capacity of {exact_size(space.capacity_bytes)}"
    )
    if space.largest_free < free:
        text += f" (the largest free piece is {short_size(space.largest_free)})"
    held: Counter[str] = Counter()
    by_producer: Counter[int] = Counter()
    for producer, segment, size in store.table.bytes_by_producer():
        by_producer[producer] += size if space.holds((segment << SEGMENT_BITS, 0)) else 0
    for session in sessions:
        pid = sessions.pid_of(session)
        who = f"pid {pid}" if pid else "an unattached client"
        held[f"open handles from {who}"] += by_producer.pop(session.id, 0)
        if space is store.allocator:
            held[f"transfers of {who}"] += sum(t.region.size for t in session.transfers.values())
        if session.board is not None:
            pinned = filter(space.holds, store.table.pinned_by(session.board))
            held[f"views and arrays in {who}"] += sum(size for _, size in pinned)
    held["open handles from producers that have gone"] = by_producer.total()
    holders = [f"{who}: {short_size(n)}" for who, n in held.most_common(_HOLDERS_NAMED) if n]
    return f"{text}. Held by {'; '.join(holders)}" if holders else text
