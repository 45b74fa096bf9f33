"""One memoized function: its calls, and its results as a whole."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec.structs import replace

from bridge.client.builds.finding import MISSING
from bridge.client.builds.recipe import Recipe, main_script, name_of
from bridge.client.builds.reuse import get_or_build
from bridge.client.builds.rules import Rules
from bridge.client.builds.shelf import Shelf
from bridge.client.builds.shortcut import find_first
from bridge.client.connection import Live
from bridge.dependencies.hashing import digest_of, text_digest
from bridge.dependencies.snapshot import Snapshot
from bridge.frameworks.known import Choice
from bridge.memoizing.arguments import Arguments
from bridge.memoizing.results import Results
from bridge.wire import listings
from bridge.wire import messages as m
from bridge.wire.descriptor import encode


@dataclass(frozen=True)
class Options:
    rules: Rules
    max_bytes: int | None
    choice: Choice
    is_readonly: bool
    live: Live


class Memoized:
    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        self._function = function
        self._options = options
        self._rules = options.rules
        self._arguments = Arguments(function, options.rules.ignore)
        self._name = f"memoize/{name_of(function)}"
        self._results: Results | None = None
        # The variables that make one call differ from another, as its arguments do
        closure = getattr(getattr(function, "__code__", None), "co_freevars", ())
        self._identity = frozenset(closure) | ({"self"} if self._arguments.is_method else set())

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        results = self._results
        key = None if self._identity else self._arguments.digest_if_plain(args, kwargs)
        if results and key:
            value = find_first(results.current(), encode(key.hex()), self._function, self._rules)
            if value is not MISSING:
                return value
        return self._get_or_build(args, kwargs)

    def _get_or_build(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function, rules = self._function, self._rules
        snapshot = Snapshot(rules.ignore)
        snapshot.add_function(function)
        key = family = self._arguments.digest(args, kwargs, snapshot)
        if self._arguments.is_method:
            snapshot.read_owner(function, args[0] if args else kwargs.get("self"), "self")
        rules.add_to(snapshot)
        snapshot.finish()
        if self._identity:
            key = digest_of(key, snapshot.identity_of(self._identity))
        name = f"{self._prefix()}{key.hex()}" if rules.persist else None
        shelf = Shelf(self._results or self._open(), encode(key.hex()), name, family)
        recipe = Recipe(partial(function, *args, **kwargs), rules, function, snapshot)
        return get_or_build(shelf, recipe, math.inf)

    def clear(self) -> None:
        """Forget every result of this function, in all processes and on disk."""
        results = self._results or self._open()
        connection = results.current()[0]
        for name in listings.all_names(connection.transport, self._prefix()):
            connection.backend.close(name)
        results.clear()

    def stats(self) -> m.CacheStats:
        """The totals over all processes."""
        results = self._results or self._open()
        stats = results.stats()
        persisted = listings.all_names(results.current()[0].transport, self._prefix())
        return replace(stats, entries=stats.entries + stats.versions + len(persisted), versions=0)

    def dependencies(self) -> list[Any]:
        """For a build that calls this function."""
        return [self._options.choice, *self._rules.current()]

    def __reduce__(self) -> Any:
        """For cloudpickle, which sends the functions of a script by value."""
        return Memoized, (self._function, self._options)

    def _prefix(self) -> str:
        """Of the names of its persisted results. Every script has a main module of its own."""
        script = main_script() if self._name.startswith("memoize/__main__.") else ""
        return f"{self._name}/{text_digest(script).hex()[:8] + '-' if script else ''}"

    def _open(self) -> Results:
        options = self._options
        request = m.OpenCache(self._name, options.max_bytes)
        self._results = Results(options.live, request, options.choice, options.is_readonly)
        return self._results
