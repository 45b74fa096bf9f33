"""The error for an optional dependency that is missing."""

from collections.abc import Iterator
from contextlib import contextmanager

from bridge.errors import MissingFramework


@contextmanager
def needs(extra: str, purpose: str) -> Iterator[None]:
    """Wraps the imports that the extra provides."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingFramework(
            f"{purpose} needs {error.name}; install it with Bridge's extra, as in "
            f"pip install '.[{extra}]'"
        ) from None
