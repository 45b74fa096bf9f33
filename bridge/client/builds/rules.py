"""What a caller says about a build, beyond what Bridge works out for itself."""

import inspect
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from bridge.dependencies import values
from bridge.dependencies.snapshot import Snapshot
from bridge.errors import BadRequest
from bridge.wire.export_options import check_ttl, make_options
from bridge.wire.manifest import Manifest

BUILD_WAIT_S = 600.0

Version = str | int
Names = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


@dataclass(frozen=True, slots=True)
class Rules:
    version: Version | None = None
    depends_on: tuple[Any, ...] = ()
    ignore: frozenset[str] = frozenset()
    ttl_s: float | None = None
    persist: bool | None = None
    probes: tuple[Any, ...] = ()  # the functions in `depends_on` whose results count
    options: tuple[tuple[str, Any], ...] = ()  # the values that count, with their options' names

    @property
    def metadata(self) -> dict[str, Any]:
        return {} if self.version is None else {"version": self.version}

    @property
    def paths(self) -> list[str]:
        named = (own for own in self.depends_on if isinstance(own, str | os.PathLike))
        return [os.path.expanduser(os.fsdecode(path)) for path in named]

    def current(self) -> list[Any]:
        """What they make a value depend on now. It calls the probes."""
        return [self.version, *self.depends_on, *(probe() for probe in self.probes)]

    def expiry_of(self, manifest: Manifest) -> float | None:
        """The earlier of the times that its builder and this caller allow."""
        if self.ttl_s is None:
            return manifest.expires_at
        own = manifest.built_at + self.ttl_s
        return own if manifest.expires_at is None else min(own, manifest.expires_at)

    def has_expired(self, manifest: Manifest) -> bool:
        expiry = self.expiry_of(manifest)
        return expiry is not None and time.time() >= expiry

    def add_to(self, snapshot: Snapshot) -> None:
        for name, value in self.options:
            snapshot.add_value(name, values.of_variable(value))
        for probe in self.probes:
            try:
                snapshot.add_value("depends_on", values.of_argument(probe()))
            except values.Undigestible as error:
                raise BadRequest(f"depends_on: the result of {probe!r} {error}") from None


PLAIN_RULES = Rules()


def make_rules(
    version: Version | None,
    depends_on: object,
    ignore: Names | None,
    ttl_s: float | None,
    persist: bool | None,
) -> Rules:
    if version is depends_on is ignore is None and ttl_s is persist is None:
        return PLAIN_RULES
    if not (version is None or type(version) is str):
        version = make_options(metadata={"version": version}).metadata["version"]
    dependencies = _one_or_many(depends_on)
    ignored = frozenset(map(_ignored_name, _one_or_many(ignore)))
    options: list[tuple[str, Any]] = [] if version is None else [("version", version)]
    options += [("ignore", repr(sorted(ignored)))] if ignored else []
    options += [("depends_on", dependency) for dependency in dependencies]
    return Rules(
        version,
        dependencies,
        ignored,
        None if ttl_s is None else check_ttl(ttl_s),
        None if persist is None else bool(persist),
        tuple(filter(_is_probe, dependencies)),
        tuple(options),
    )


def _one_or_many(given: object) -> tuple[Any, ...]:
    if given is None:
        return ()
    if isinstance(given, set | frozenset):
        return tuple(sorted(given, key=str))
    is_many = isinstance(given, list | tuple) or hasattr(given, "__next__")
    return tuple(given) if is_many else (given,)  # type: ignore[arg-type]


def _ignored_name(name: object) -> str:
    if not isinstance(name, str | os.PathLike):
        raise BadRequest(f"ignore: expected names or paths, got {type(name).__name__}")
    return os.fsdecode(name)


def _is_probe(dependency: object) -> bool:
    """Whether it is a function that takes no arguments."""
    if not callable(dependency) or isinstance(dependency, type):
        return False
    if inspect.iscoroutinefunction(dependency):
        raise BadRequest("depends_on: cannot await a coroutine function; pass its result instead")
    try:
        inspect.signature(dependency).bind()
    except TypeError:
        return False
    except ValueError:  # some built-in functions have no signature
        return inspect.isbuiltin(dependency)
    return not hasattr(dependency, "forward")  # a PyTorch module's signature takes anything
