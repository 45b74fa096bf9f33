"""A probe for each vendor's accelerators. Each loads its library only when it is looked for."""

import io
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from importlib import import_module
from typing import NoReturn

from bridge.monitor.probes.base import Probe

_NAMES = ("nvidia", "amd", "intel", "tpu", "neuron")


def installed() -> dict[str, Callable[[float], Probe]]:
    """Those whose library is there. Each takes the interval, and raises if it cannot be used.

    Call it before other threads print: `amdsmi` writes to standard output when it fails to load.
    """
    found = {}
    for name in _NAMES:
        try:
            with redirect_stdout(io.StringIO()):
                found[name] = import_module(f"{__name__}.{name}").open_probe
        except Exception as error:
            if not _is_missing(error):
                found[name] = partial(_fail, error)
    return found


def _is_missing(error: Exception) -> bool:
    """The vendor's package, or the library under it. `amdsmi` gives the latter as a `KeyError`."""
    is_library = isinstance(error, OSError) and "No such file" in str(error)
    return is_library or isinstance(error, ModuleNotFoundError) or error.args == ("libamd_smi.so",)


def _fail(error: Exception, _interval_s: float) -> NoReturn:
    raise error
