"""What clients lost when they were taken out of their channels, kept until they come back."""

from collections.abc import Callable
from typing import NamedTuple

from bridge.errors import ChannelClosed
from bridge.worker.recovery.checkpoint import Checkpoint

_REMEMBERED = 16_384


class Absence(NamedTuple):
    name: str  # its channel's
    channel_id: int
    group: int  # zero unless it was a receiver
    lost: str = ""


class Losses:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._known = {
            member: Absence(*saved) for member, saved in checkpoint.inherit("loss").items()
        }

    def record(self, member: int, absence: Absence) -> None:
        self._checkpoint.save("loss", member, absence)
        self._known[member] = absence
        if len(self._known) > _REMEMBERED:
            self.forget(next(iter(self._known)))

    def record_loss(self, channel_id: int, group: int | None, describe: Callable[[], str]) -> None:
        """For those who are absent from that group, or with None from any part of the channel."""
        affected = [
            (member, absence)
            for member, absence in self._known.items()
            if absence.channel_id == channel_id
            and group in (None, absence.group)
            and not absence.lost
        ]
        if lost := affected and describe():
            for member, absence in affected:
                self.record(member, absence._replace(lost=lost))

    def forget(self, member: int) -> None:
        if self._known.pop(member, None):
            self._checkpoint.save("loss", member, None)

    def check(self, member: int) -> None:
        if (absence := self._known.get(member)) and absence.lost:
            raise ChannelClosed(
                f"this client was taken out of channel {absence.name!r}, because it was silent for "
                f"longer than its lease or its connection ended. {absence.lost}",
                "lapsed",
            )
