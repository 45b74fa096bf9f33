"""Takes over from the last worker, which may have died at any instruction."""

from functools import partial

from bridge.telemetry.events import NOBODY
from bridge.worker import guard
from bridge.worker.exchange import Exchange
from bridge.worker.facts import Facts
from bridge.worker.journal import RECORDS, Journal, Record, Step
from bridge.worker.names import Names
from bridge.worker.sessions import Session, Sessions
from bridge.worker.store import Store
from bridge.worker.transfers import Transfers


def recover(
    store: Store,
    journal: Journal,
    facts: Facts,
    sessions: Sessions,
    names: Names,
    transfers: Transfers,
    exchange: Exchange,
    now: float,
) -> None:
    # First, since the rest frees what it looks at.
    journal.recover(lambda last: bool(guard.for_peer("read a record", _took_effect, store, last)))
    store.recover(sessions.restore(), now)
    by_id = {session.id: session for session in sessions}
    exchange.channels.restore(by_id.keys(), now)
    names.restore()
    calls = facts.inherit("call")
    for record in journal.latest(1):
        handle, call = record.values[:2]
        if record.step in (Step.EXPORT, Step.PUBLISH):  # finish giving it its name, if it has one
            guard.for_peer("finish naming a handle", transfers.give_name, NOBODY, handle, now)
        elif record.step == Step.SEND and call and store.queues.is_open_call(call):
            facts.save("call", call, calls.setdefault(call, (record.session, handle)))
    for call, (session_id, handle) in calls.items():
        if session_id in by_id:
            by_id[session_id].calls[call] = handle
        else:
            store.post.hang_up(call, handle)
            facts.save("call", call, None)
    for record in journal.latest(RECORDS - 1):
        if session := by_id.get(record.session):
            _allow_cancel(store, transfers, exchange, session, record)
    exchange.sweep(now)


def _allow_cancel(
    store: Store, transfers: Transfers, exchange: Exchange, session: Session, record: Record
) -> None:
    """Its client may have missed the reply, and then give the request up."""
    handle, second, third = record.values[:3]
    if record.step == Step.EXPORT:
        session.remember(record.request, partial(transfers.undo_export, session, handle))
    elif record.step == Step.SEND and second:
        session.remember(record.request, lambda _: exchange.courier.hang_up(session, second))
    elif record.step == Step.RECEIVE and (third or store.is_ready(second)):
        exchange.courier.note_kept(session, record.request, second, third)


def _took_effect(store: Store, record: Record) -> bool:
    keeper, queues, (handle, *values) = store.keeper, store.queues, record.values
    match record.step:
        case Step.EXPORT:
            return keeper.was_sealed(handle)
        case Step.TAKE:
            return keeper.was_closed_by_worker(handle)
        case Step.SEND:
            if not (sent := queues.was_sent(handle)) and values[0]:
                store.post.hang_up(values[0], 0)
            return sent
        case Step.RECEIVE:
            receipt, call, channel, group, cursor = values[:5]
            if call:
                won = queues.has_claimed(call, record.session)
            elif channel:
                won = queues.was_claimed(channel, group, cursor)
            else:
                won = keeper.was_closed_by_worker(handle)
            if not won:
                store.discard(receipt)
            return won
        case Step.FAIL:
            if keeper.was_sealed(handle):
                store.post.answer(values[0], record.session, handle, True)
            return False
    return True
