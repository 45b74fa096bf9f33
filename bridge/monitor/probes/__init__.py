"""A probe for each vendor's accelerators. Each loads its library only when it is looked for."""

import io
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from importlib import import_module

from bridge.monitor.probes.base import Probe

_NAMES = ("nvidia", "amd", "intel", "tpu", "neuron")


def installed() -> dict[str, Callable[[float], Probe]]:
    """Those whose library loads. Each takes the interval, and raises if it finds no driver.

    Call it before other threads print: `amdsmi` writes to standard output when it fails to load.
    """
    found = {}
    for name in _NAMES:
        with suppress(Exception), redirect_stdout(io.StringIO()):
            found[name] = import_module(f"{__name__}.{name}").open_probe
    return found
