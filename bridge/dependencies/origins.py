"""Remembers what a variable was before builds changed it, as they do a counter.

A build that changes a variable goes on seeing that earlier value, until something other than a
build changes it. So its counter causes no rebuild, and an edit to the same variable does.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

from bridge.dependencies.kinds import Digested

_MOST_ORIGINS = 4096


@dataclass(slots=True)
class Origin:
    first: Digested  # before any build changed it
    latest: bytes  # the digest that the last build left it with
    by_build: dict[bytes, Digested] = field(default_factory=dict)  # as each first saw it
    running: int = 0  # builds that may be changing it now

    def accounts_for(self, found: Digested) -> bool:
        return bool(self.running) or found.digest == self.latest


known: dict[Hashable, Origin] = {}


def before_builds(key: Hashable, found: Digested, build: bytes, is_written: bool) -> Digested:
    """`is_written` says that the build's code can be seen to write to the variable."""
    origin = known.get(key)
    if origin is None or not origin.accounts_for(found):
        return found
    earlier = origin.by_build.get(build) or (origin.first if is_written else found)
    # A method's digest leaves out its object, which may be another one by now.
    return found if earlier.digest == found.digest else earlier


def claim(key: Hashable, found: Digested, counted: Digested, build: bytes) -> Origin:
    """For a build that changes a variable which it has found so, and has counted so."""
    origin = known.get(key)
    if origin is None or not origin.accounts_for(found):
        if len(known) >= _MOST_ORIGINS:
            known.pop(next(iter(known.copy())), None)
        origin = known[key] = Origin(counted, found.digest)
    origin.by_build.setdefault(build, counted)
    return origin
