"""Digests a call's arguments, alike however they were passed."""

import inspect
from collections.abc import Callable
from inspect import Parameter
from itertools import islice
from typing import Any

from bridge.dependencies import values
from bridge.dependencies.hashing import digest_of, text_digest
from bridge.dependencies.kinds import PLAIN
from bridge.dependencies.snapshot import Snapshot
from bridge.errors import UnsupportedType

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_ANY = inspect.signature(lambda *args, **kwargs: None)


class Arguments:
    def __init__(self, function: Callable[..., Any], ignore: frozenset[str]) -> None:
        self._function = function
        self._ignore = ignore
        try:
            self._signature = inspect.signature(function)
        except ValueError:  # some built-in functions have none
            self._signature = _ANY
        parameters = list(self._signature.parameters.values())
        self.is_method = bool(parameters) and parameters[0].name == "self"
        self._required = [
            own.name for own in parameters if own.kind in _POSITIONAL and own.default is own.empty
        ]
        # A call with this many positional arguments, and no others, needs no binding.
        self._plain_count = len(self._required) if ignore.isdisjoint(self._required) else -1

    def digest(self, args: tuple[Any, ...], kwargs: dict[str, Any], snapshot: Snapshot) -> bytes:
        """It leaves out `self`. The code and the paths in them go to the snapshot."""
        named = self._bind(args, kwargs)
        if digest := self._of_plain(named):
            snapshot.add_strings(tuple(named.values()))
            return digest
        return digest_of(*(self._digest_one(*argument, snapshot) for argument in named.items()))

    def digest_if_plain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes | None:
        if not kwargs and len(args) == self._plain_count:
            return values.of_plain(args[1:] if self.is_method else args)
        return self._of_plain(self._bind(args, kwargs))

    def _of_plain(self, named: dict[str, Any]) -> bytes | None:
        if list(named) == self._required[self.is_method :]:
            return values.of_plain(tuple(named.values()))
        return values.of_plain((..., *named, *named.values()))

    def _digest_one(self, name: str, value: Any, snapshot: Snapshot) -> bytes:
        try:
            found = values.of_argument(value)
        except values.Undigestible as error:
            function = getattr(self._function, "__qualname__", "the function")
            raise UnsupportedType(
                f"{function}: the argument `{name}` {error}. Pass something that stands for it, "
                f"or if it does not change the result, use ignore=[{name!r}]"
            ) from None
        snapshot.take(name, found)
        return digest_of(text_digest(name), found.digest)

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """By name, without those that are ignored or have their defaults."""
        if not kwargs and len(args) == self._plain_count:
            pairs = zip(self._required, args, strict=True)
            return dict(islice(pairs, self.is_method, None))
        signature = self._signature
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError:  # a decorator may take others than it shows, or else the call will fail
            signature = _ANY
            bound = signature.bind(*args, **kwargs)
        named: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            parameter = signature.parameters[name]
            if name in self._ignore or (name == "self" and self.is_method):
                continue
            if parameter.kind in _VARIADIC:
                items = enumerate(value) if isinstance(value, tuple) else value.items()
                named |= _spread(name, items, self._ignore)
            elif not _is_default(value, parameter.default):
                named[name] = value
        return named


def _spread(name: str, items: Any, ignore: frozenset[str]) -> dict[str, Any]:
    return {f"{name}[{key!r}]": value for key, value in items if key not in ignore}


def _is_default(value: Any, default: Any) -> bool:
    if value is default:
        return True
    is_alike = type(value) is type(default) and type(value) in PLAIN
    return is_alike and value == default and repr(value) == repr(default)  # 0.0 is not -0.0
