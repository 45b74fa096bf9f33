"""All that is known of a build before it runs: its code, its libraries and its values."""

import os
import sys
from collections.abc import Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from bridge.dependencies import libraries, origins, reach, values
from bridge.dependencies.bytecode import Summary
from bridge.dependencies.hashing import digest_of
from bridge.dependencies.kinds import Digested, is_shared_number, is_users, wrapped_by
from bridge.dependencies.reach import Reach
from bridge.dependencies.steps import Unread, follow, spell
from bridge.dependencies.walk import Part, Variable, Walk

PYTHON_PART = Part("library", libraries.PYTHON, libraries.version_of(libraries.PYTHON))
_WORKING_FOLDER = {"getcwd", "cwd"}


class Reading(NamedTuple):
    """A variable that can change in place, as it was found."""

    variable: Variable
    label: str
    value: Any
    found: Digested
    counted: Digested  # which differs if builds have changed it


class Snapshot(Walk):
    def __init__(self, ignore: frozenset[str]) -> None:
        super().__init__(ignore)
        self.fingerprint = b""
        self.build = b""  # stands for the function's code
        self.reaches: list[Reach] = []
        self.readings: list[Reading] = []
        self._arguments: tuple[Any, ...] = ()

    def add_function(self, function: Any) -> None:
        """The build itself, whose name does not count."""
        is_plain = type(function) is FunctionType
        if not (is_plain and is_users(function)):
            adopt_caller(function)
        if is_plain and is_users(function):
            self._met[id(function)] = 0xFFFFFFFF
            self.enter_function(function)
        else:
            self.add_value("the build", values.of_variable(function), "code")

    def add_strings(self, arguments: tuple[Any, ...]) -> None:
        """Those among plain arguments, which may be paths."""
        self._arguments = arguments

    def add_value(self, name: str, found: Digested, kind: Any = "option") -> None:
        self.add(Part(kind, name, found.digest))
        self.take(name, found)

    def finish(self) -> None:
        super().finish()
        self.fingerprint = digest_of(PYTHON_PART.digest, *self.pieces)

    def enter_code(self, function: FunctionType) -> Summary:
        found = reach.of_code(function, self.ignore)
        self.build = self.build or found.summaries[0].digest
        self._include(found)
        return found.summaries[0]

    def enter_class(self, kind: type) -> None:
        self._include(reach.of_class(kind, self.ignore))

    def _include(self, found: Reach) -> None:
        self.pieces.append(found.digest)
        if found not in self.reaches:
            self.reaches.append(found)
            for variable in found.live:
                self.read(variable)

    def read(self, variable: Variable) -> None:
        if self.ignore and self.is_ignored(variable):
            return
        value, label = variable.get(), variable.name
        if variable.steps:
            if is_shared_number(value) and self.writes(variable):
                return
            value, steps = follow(value, variable.steps)
            label = spell(label, steps)
            if value is Unread:
                return
        found = counted = values.of_variable(value)
        if origins.known and (key := key_of(variable)) in origins.known:
            counted = origins.before_builds(key, found, self.build, self.writes(variable))
        self.readings.append(Reading(variable, label, value, found, counted))
        self.pieces.append(counted.digest)
        if counted.code or counted.strings:
            self.take(label, counted)

    def writes(self, variable: Variable) -> bool:
        """Whether the code can be seen to write to it."""
        words = variable.words()
        return any(not own.written.isdisjoint(words) for own in self.reaches)

    def identity_of(self, names: frozenset[str]) -> bytes:
        """A digest of what has been read of those variables, such as `self`."""
        own = (own for own in self.readings if own.variable.name.partition(".")[0] in names)
        return digest_of(*(reading.counted.digest for reading in own))

    # What only a miss, or a check of some files, needs

    def all_parts(self) -> list[Part]:
        found = [Part("value", own.label, own.counted.digest) for own in self.readings]
        found += self.parts
        found += [part for own in self.reaches for part in own.parts]
        return [*found, PYTHON_PART]

    def has_code(self, code_id: int) -> bool:
        return any(code_id in summary.code_ids for summary in self._all_summaries())

    @property
    def imports_by_name(self) -> bool:
        return any(own.imports_by_name for own in self.reaches)

    @property
    def uses_working_folder(self) -> bool:
        return any(summary.names & _WORKING_FOLDER for summary in self._all_summaries())

    def string_groups(self) -> list[tuple[str, tuple[Any, ...]]]:
        """The strings of each function and each variable, after its name."""
        arguments = "arguments", tuple(own for own in self._arguments if type(own) is str)
        reached = (group for own in self.reaches for group in own.strings)
        return [arguments, *self.strings, *reached]

    def folders_of_code(self) -> Iterator[str]:
        """Those of the modules that look at their own `__file__`."""
        for summary in self._all_summaries():
            if "__file__" in summary.names:
                yield os.path.dirname(summary.code.co_filename) or "."

    def sources(self) -> set[str]:
        return {os.path.abspath(file) for own in self.reaches for file in own.sources}

    def _all_summaries(self) -> Iterator[Summary]:
        return (summary for own in self.reaches for summary in own.summaries)


def key_of(variable: Variable) -> tuple[Any, ...]:
    """It is the same by whatever name a method's object was reached."""
    return variable.holder, variable.name.rpartition(".")[2], variable.steps


def adopt_caller(function: Any) -> None:
    """An installed package that gives Bridge a function of its own is the user's code."""
    function = getattr(function, "__func__", function) if type(function) is MethodType else function
    function = function.func if type(function) is partial else function
    while (inner := wrapped_by(function)) is not None:
        function = inner
    if type(function) is not FunctionType or is_users(function):
        return
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    frame: Any = sys._getframe(1)
    while frame and str(frame.f_globals.get("__name__")).startswith("bridge."):
        frame = frame.f_back
    is_callers = frame and str(frame.f_globals.get("__name__")).partition(".")[0] == package
    if is_callers or function.__name__ == "<lambda>":
        libraries.adopt(package)
