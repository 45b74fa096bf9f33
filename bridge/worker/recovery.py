"""Takes over from the last worker, which may have died at any instruction."""

from functools import partial

from bridge.telemetry.events import NOBODY
from bridge.worker.exchange import Exchange
from bridge.worker.journal import Journal, Record, Step
from bridge.worker.names import Names
from bridge.worker.sessions import Sessions
from bridge.worker.store import Store
from bridge.worker.transfers import Transfers


def recover(
    store: Store,
    journal: Journal,
    sessions: Sessions,
    names: Names,
    transfers: Transfers,
    exchange: Exchange,
    now: float,
) -> None:
    journal.recover(partial(_took_effect, store))  # first, since the rest frees what it looks at
    store.recover(sessions.restore(now), now)
    by_id = {session.id: session for session in sessions}
    exchange.channels.restore(by_id.keys(), now)
    names.restore()
    for record in journal.latest(1):
        if record.step in (Step.EXPORT, Step.PUBLISH):  # finish giving it its name, if it has one
            transfers.give_name(NOBODY, record.values[0], now)
    for call, (session_id, handle) in journal.inherit("call").items():
        if session_id in by_id:
            by_id[session_id].calls[call] = handle
        else:
            store.post.hang_up(call, handle)
            journal.save("call", call, None)
    exchange.sweep(now)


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
