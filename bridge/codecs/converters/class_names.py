"""Names a class, and finds it again without importing anything or running any of its code."""

import sys
import weakref
from typing import Any

# The classes that their names do not lead to, such as those made inside a function
_local: "weakref.WeakValueDictionary[str, type]" = weakref.WeakValueDictionary()


def name_of(kind: type) -> str:
    """A process that `multiprocessing` has spawned knows the main module by another name."""
    module = "__main__" if kind.__module__ == "__mp_main__" else kind.__module__
    return f"{module}:{kind.__qualname__}"


def local_name_of(kind: type) -> str:
    """It leads to the class only in this process, and in those that it forks from now on."""
    _local[name := f"{name_of(kind)}@{id(kind):x}"] = kind
    return name


def find(name: str) -> type | None:
    found = _local.get(name) if "@" in name else _follow(name)
    return found if issubclass(type(found), type) else None


def in_main(qualified_name: str) -> Any:
    """What the program's own script or notebook has under that name, or None."""
    return _follow(f"__main__:{qualified_name}")


def is_in_main(thing: Any) -> bool:
    """For a class or a function."""
    return thing.__module__ == "__main__" and in_main(thing.__qualname__) is thing


def _follow(name: str) -> Any:
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for step in path.split("."):
        if issubclass(type(found), type):
            found = type.__getattribute__(found, "__dict__").get(step)
        elif issubclass(type(found), type(sys)):  # a lazy module would load itself for `vars`
            found = object.__getattribute__(found, "__dict__").get(step)
        else:
            return None
    return found
