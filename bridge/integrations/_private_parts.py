"""Notices when another library no longer has a private part that an integration relies on."""

import inspect
from pkgutil import resolve_name

from bridge.common.warning import warn
from bridge.errors import FallbackWarning


def are_there(*parts: str) -> bool:
    """Warns if one is not. Each is `module:name`, then perhaps `(its, first, parameters)`."""
    for part in parts:
        name, _, parameters = part.removesuffix(")").partition("(")
        if not _is_there(name, parameters.split(", ") if parameters else []):
            warn_of_change(name.replace(":", "."))
            return False
    return True


def warn_of_change(name: str) -> None:
    warn(
        f"Bridge is leaving data to be pickled as usual, since {name} has changed", FallbackWarning
    )


def _is_there(name: str, parameters: list[str]) -> bool:
    try:
        part = resolve_name(name)
        own = list(inspect.signature(part).parameters) if parameters else []
    except (ImportError, AttributeError, TypeError, ValueError):
        return False
    return own[: len(parameters)] == parameters
