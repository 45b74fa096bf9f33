"""Tells the changes that a build makes to its variables from those that others make meanwhile."""

from types import MethodType

from bridge.dependencies import origins, values
from bridge.dependencies.kinds import Absent
from bridge.dependencies.origins import Origin
from bridge.dependencies.snapshot import Reading, Snapshot, key_of
from bridge.dependencies.steps import follow


class Changes:
    """Make it just before a build, and finish it just after."""

    def __init__(self, before: Snapshot) -> None:
        self._before = before
        self._claimed: dict[int, Origin] = {}  # by the reading's number
        for number, reading in enumerate(before.readings):
            if reading.counted is not reading.found or before.writes(reading.variable):
                origin = self._claimed[number] = self._claim(reading)
                origin.running += 1

    def _claim(self, reading: Reading) -> Origin:
        key = key_of(reading.variable)
        return origins.claim(key, reading.found, reading.counted, self._before.build)

    def finish(self) -> list[str]:
        """The variables that something else has given other values."""
        changed_in_place: list[str] = []
        replaced = []
        for number, reading in enumerate(self._before.readings):
            value = follow(reading.variable.get(), reading.variable.steps)[0]
            digest = values.of_variable(value).digest
            if origin := self._claimed.get(number):
                origin.latest = digest
                origin.running -= 1
            elif digest == reading.found.digest:
                continue
            elif value is reading.value or _is_filled_in(reading):
                self._claim(reading).latest = digest
                changed_in_place.append(reading.label)
            else:
                replaced.append((reading, digest))
        foreign = []
        for reading, digest in replaced:
            if reading.label.startswith(tuple(changed_in_place)):  # it is a part of one of those
                self._claim(reading).latest = digest
            else:
                foreign.append(reading.label)
        return [*foreign, *(name for own in self._before.reaches for name in own.reassigned())]


def _is_filled_in(reading: Reading) -> bool:
    """As an attribute is that is computed on first use."""
    return bool(reading.variable.steps) and (
        reading.value is Absent or type(reading.value) is MethodType
    )
