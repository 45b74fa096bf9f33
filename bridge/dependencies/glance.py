"""A simple function's fingerprint, worked out without the cost of a whole snapshot.

It lays out the pieces as `Snapshot` does. Where the two differ, as they do for a counter, no stored
value has this fingerprint, and the caller goes on to take a snapshot.
"""

from collections.abc import Sequence
from types import FunctionType
from typing import Any

from bridge.dependencies import reach, values
from bridge.dependencies.hashing import digest_of
from bridge.dependencies.kinds import PLAIN, is_code, is_frozen
from bridge.dependencies.snapshot import PYTHON_PART
from bridge.dependencies.steps import Unread, follow
from bridge.dependencies.walk import contents_of


def fingerprint_of(
    function: Any, ignore: frozenset[str], options: Sequence[tuple[str, Any]]
) -> bytes | None:
    """None unless its reach is known, and all that it reads beyond that is immutable data."""
    if type(function) is not FunctionType or function.__dict__:
        return None
    known = reach.known_of(function.__code__, function.__globals__, ignore)
    if known is None:
        return None
    read = []
    for variable in known.live:
        read.append(follow(variable.get(), variable.steps)[0])
    if cells := function.__closure__:
        for number, steps in known.closure_reads:
            value = contents_of(cells[number])
            read.append(follow(value, steps)[0] if steps else value)
    if function.__defaults__:
        read += reversed(function.__defaults__)
    if function.__kwdefaults__:
        read += function.__kwdefaults__.values()
    for _, value in options:
        read.append(value)
    pieces = [PYTHON_PART.digest, known.digest]
    for value in read:
        if type(value) in PLAIN:
            pieces.append(values.digest_of_plain(value))
        elif value is Unread:
            continue
        elif is_code(value) or not is_frozen(value):
            return None
        else:
            found = values.of_variable(value)
            if found.code:
                return None
            pieces.append(found.digest)
    return digest_of(*pieces)
