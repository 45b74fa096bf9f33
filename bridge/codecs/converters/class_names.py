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
    if "@" in name:
        return _local.get(name)
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for step in path.split("."):
        if issubclass(type(found), type):
            found = type.__getattribute__(found, "__dict__").get(step)
        elif issubclass(type(found), type(sys)):  # a lazy module would load itself for `vars`
            found = object.__getattribute__(found, "__dict__").get(step)
        else:
            return None
    return found if issubclass(type(found), type) else None
