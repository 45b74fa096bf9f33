"""One call's way of making its value, and whether a stored version would be made the same."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from bridge.client.builds.rules import Rules
from bridge.dependencies import inputs
from bridge.dependencies.snapshot import Snapshot
from bridge.errors import BadRequest, BridgeError
from bridge.wire.manifest import Input, Manifest

_MOST_NAME_CHARACTERS = 200


class Recipe:
    __slots__ = ("_snapshot", "broken", "build", "function", "rules")

    def __init__(
        self,
        build: Callable[[], Any],
        rules: Rules,
        function: Any = None,
        snapshot: Snapshot | None = None,
    ) -> None:
        """A memoized function gives itself, and a snapshot that has its arguments."""
        self.build = build
        self.rules = rules
        self.function = function
        self._snapshot = snapshot
        self.broken: dict[str, BridgeError] = {}  # the versions that did not open, by their ids

    @property
    def snapshot(self) -> Snapshot:
        """It is taken on first use, since a value that was published needs none."""
        if self._snapshot is None:
            check_build(self.build)
            snapshot = Snapshot(self.rules.ignore)
            snapshot.add_function(self.build)
            self.rules.add_to(snapshot)
            snapshot.finish()
            self._snapshot = snapshot
        return self._snapshot

    def would_make(self, manifest: Manifest) -> bool:
        snapshot = self.snapshot
        is_same = manifest.fingerprint == snapshot.fingerprint
        return is_same and is_current(manifest, self.rules, snapshot)

    def changed_inputs(self, manifest: Manifest) -> list[Input]:
        holds = partial(inputs.holds, snapshot=self.snapshot, worth_s=manifest.duration_s)
        return [recorded for recorded in manifest.inputs if not holds(recorded)]


def is_current(manifest: Manifest, rules: Rules, snapshot: Snapshot | None) -> bool:
    """Whether it has yet to expire, and all that its build read is as it was."""
    if rules.has_expired(manifest):
        return False
    for recorded in manifest.inputs:
        if not inputs.holds(recorded, snapshot, manifest.duration_s):
            return False
    return True


def check_build(build: object) -> None:
    if not callable(build):
        kind = type(build).__name__
        raise BadRequest(f"build: expected a function that makes the value, got {kind}")


def name_of(function: Any) -> str:
    """Its module and qualified name."""
    while isinstance(function, partial):
        function = function.func
    named = function if hasattr(function, "__qualname__") else type(function)
    module = str(getattr(named, "__module__", None) or "builtins")
    name = f"{module.replace('__mp_main__', '__main__')}.{named.__qualname__}"
    return name[-_MOST_NAME_CHARACTERS:]


def shown_name_of(function: Any) -> str:
    """The same, with the script's name for its main module."""
    name = name_of(function)
    if not name.startswith("__main__."):
        return name
    script = os.path.basename(main_script()).removesuffix(".py")
    text = name.replace("__main__", script or "__main__", 1)
    return text[-_MOST_NAME_CHARACTERS:].encode(errors="replace").decode()


def main_script() -> str:
    """Empty in a notebook."""
    return str(getattr(sys.modules.get("__main__"), "__file__", None) or "")
