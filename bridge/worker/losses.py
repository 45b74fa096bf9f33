"""What clients lost when they were taken out of their channels, kept until they come back."""

from bridge.errors import ChannelClosed
from bridge.worker.facts import Facts

_REMEMBERED = 16_384


class Losses:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        # By member: its channel's ticket and name, and what it has lost, if anything yet.
        self._known: dict[int, tuple[int, str, str]] = facts.inherit("loss")

    def note(self, member: int, ticket: int, name: str, lost: str) -> None:
        self._facts.save("loss", member, fact := (ticket, name, lost))
        self._known[member] = fact
        if len(self._known) > _REMEMBERED:
            self.forget(next(iter(self._known)))

    def note_for_channel(self, ticket: int, lost: str) -> None:
        for member, (own, name, earlier) in list(self._known.items()):
            if own == ticket and not earlier:
                self.note(member, ticket, name, lost)

    def forget(self, member: int) -> None:
        if self._known.pop(member, None):
            self._facts.save("loss", member, None)

    def check(self, member: int) -> None:
        _, name, lost = self._known.get(member, (0, "", ""))
        if lost:
            raise ChannelClosed(
                f"this client was taken out of channel {name!r}, because it was silent for longer "
                f"than its lease or its connection ended. {lost}",
                "lapsed",
            )
