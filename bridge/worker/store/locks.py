"""Locks. Each is a queue of tickets, and the first of those holds it."""

from typing import NamedTuple

from bridge.errors import BadRequest
from bridge.worker.recovery.checkpoint import Checkpoint


class Claim(NamedTuple):
    session: int
    scope: str
    name: str


class Locks:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._claims: dict[int, Claim] = {}  # by ticket
        self._queues: dict[tuple[str, str], list[int]] = {}
        for ticket, saved in checkpoint.inherit("lock").items():
            self._add(ticket, Claim(*saved))

    def sessions(self) -> set[int]:
        return {claim.session for claim in self._claims.values()}

    def join(self, ticket: int, claim: Claim) -> None:
        """Put a ticket at the end of its queue, unless it is there already."""
        if ticket not in self._claims:
            self._checkpoint.save("lock", ticket, claim)
            self._add(ticket, claim)
        elif self._claims[ticket] != claim:
            raise BadRequest("ticket: is in use for another lock, or by another client")

    def holds(self, ticket: int) -> bool:
        claim = self._claims.get(ticket)
        return claim is not None and self._queues[claim[1:]][0] == ticket

    def first_ticket(self, scope: str, name: str) -> int | None:
        """The one that holds that lock."""
        queue = self._queues.get((scope, name))
        return queue[0] if queue else None

    def holder_for(self, ticket: int) -> int:
        """The session that has the lock which this ticket waits for."""
        return self._claims[self._queues[self._claims[ticket][1:]][0]].session

    def leave(self, ticket: int, session: int) -> bool:
        """True if it held the lock."""
        if (claim := self._claims.get(ticket)) is None or claim.session != session:
            return False
        was_held, queue = self.holds(ticket), self._queues[claim[1:]]
        self._checkpoint.save("lock", ticket, None)
        del self._claims[ticket]
        queue.remove(ticket)
        if not queue:
            del self._queues[claim[1:]]
        return was_held

    def leave_all(self, session: int) -> None:
        for ticket in [
            ticket for ticket, claim in self._claims.items() if claim.session == session
        ]:
            self.leave(ticket, session)

    def _add(self, ticket: int, claim: Claim) -> None:
        self._claims[ticket] = claim
        self._queues.setdefault(claim[1:], []).append(ticket)
