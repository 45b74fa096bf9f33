"""Works out how to store containers so that an object which they share stays one object.

An index, such as a dict of a list's items by their ids, is stored as links to those items. Any
other part that has several owners is *common*: it stays an ordinary object, outside the records.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from bridge._native import Survey, survey
from bridge.integrations._datasets import arrays
from bridge.integrations._datasets.arrays import OwnMemory
from bridge.integrations._datasets.finding import Container, Findings
from bridge.integrations._datasets.parts import KINDS
from bridge.tensors.sources import Array


@dataclass(eq=False)
class Plan:
    """How to store one sequence of values."""

    path: str
    values: Sequence[Any]
    survey: Survey
    target: "Plan | None" = None  # that has the objects which its values are
    is_grouped: bool = False  # each value is a list of such objects
    common: set[int] = field(default_factory=set)  # the ids of its common parts

    @cached_property
    def positions(self) -> dict[int, int]:
        """Of its values, by their ids."""
        return {id(value): position for position, value in enumerate(self.values)}

    def has_all(self, objects: Any) -> bool:
        return all(map(self.positions.__contains__, map(id, objects)))

    @property
    def own_ids(self) -> Array:
        """Of the parts that it stores and that have other owners, once for each place."""
        if self.target is None:
            return np.frombuffer(self.survey.shared, np.uintp)
        return np.fromiter(map(id, self.values if self.is_grouped else ()), np.uintp)


def plan(findings: Findings, memory: OwnMemory) -> dict[int, Plan]:
    """For each container, by the id of its original."""
    excluded = survey(findings.excluded, KINDS)
    outside_ids = np.union1d(
        np.fromiter(findings.paths, np.uintp), np.frombuffer(excluded.shared, np.uintp)
    )
    ungrouped: set[int] = set()
    while True:
        plans, every = _link(findings.containers, ungrouped)
        repeated = _repeated([outside_ids, *(own.own_ids for own in every)])
        tangled = {
            key for key, own in plans.items() if own.is_grouped and _any_in(own.own_ids, repeated)
        }
        if not tangled:
            break
        ungrouped |= tangled
    stored = [own for own in every if own.target is None]
    unmovable = _unmovable_arrays(stored, [*findings.arrays, *excluded.arrays], memory)
    for own in stored:
        own.common = set(np.intersect1d(own.own_ids, repeated).tolist())
        own.common |= unmovable.intersection(map(id, own.survey.arrays))
    return plans


def _link(containers: list[Container], ungrouped: set[int]) -> tuple[dict[int, Plan], list[Plan]]:
    """Gives each container's plan, and those along with any others that they lead to."""
    plans = {}
    every: list[Plan] = []
    for container in sorted(containers, key=lambda own: -len(own.original)):
        key = id(container.original)
        own = Plan(container.path, container.values, container.survey)
        if own.survey.can_change:
            _find_target(own, every, may_group=key not in ungrouped)
        plans[key] = own
        every.append(own)
    return plans, every


def _find_target(own: Plan, earlier: list[Plan], may_group: bool) -> None:
    """If it repeats its own values, it gets a new target that has each of them once."""
    if not own.survey.shared:
        return
    is_of_lists = may_group and set(map(type, own.values)) == {list} and any(own.values)
    for other in earlier:
        if not (other.survey.can_change and other.survey.shared):
            continue
        if other.has_all(own.values):
            own.target = other
            return
        if is_of_lists and other.has_all(chain.from_iterable(own.values)):
            own.target = other
            own.is_grouped = True
            return
    if len(own.positions) < len(own.values):
        distinct = [own.values[position] for position in own.positions.values()]
        own.target = Plan(own.path, distinct, survey(distinct, KINDS))
        earlier.append(own.target)


def _repeated(ids: list[Array]) -> Array:
    distinct, counts = np.unique(np.concatenate(ids), return_counts=True)
    repeated: Array = distinct[counts > 1]
    return repeated


def _any_in(ids: Array, others: Array) -> bool:
    return bool(np.isin(ids, others).any())


def _unmovable_arrays(stored: list[Plan], outside: list[Any], memory: OwnMemory) -> set[int]:
    """The ids of the arrays that overlap another, or that are not in this process's own memory."""
    inside = [array for own in stored for array in own.survey.arrays]
    runs = arrays.runs_of([*inside, *outside], memory)
    alone = {id(run.arrays[0]) for run in runs if len(run.arrays) == 1}
    others = (array for array in inside if id(array) not in alone)
    spans = ((array, memory.span_of(array)) for array in others)
    return {id(array) for array, span in spans if span is None or span.start < span.end}
