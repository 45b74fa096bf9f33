"""A builder's own memory: a value that is not stored, and the copy of one that is."""

import gc
import sys
import time
from copy import copy
from typing import Any

from bridge._native import Progress, Region, trim_heap, trim_on_free
from bridge.client.builds.shelf import Home
from bridge.client.decoder import Copy
from bridge.common.config import Switches
from bridge.common.policy import Policy
from bridge.dependencies import large
from bridge.dependencies.allowance import Allowance
from bridge.tensors.pieces import Pieces
from bridge.wire.descriptor import Details

_NO_LIMITS = Policy(sys.maxsize, None, client=Switches())
WORTH_RETURNING_BYTES = 16 << 20
_ALWAYS_RETURNED_BYTES = 128 << 20

_allowance = Allowance()


def as_if_stored(value: Any, home: Home) -> Any:
    """What storing it and getting it again would give. Copies the value."""
    connection, _, decoder = home.current()
    context = copy(connection.context)
    context.policy = _NO_LIMITS
    context.uses_arena = False
    progress = Progress(connection.limit_s)
    payload = home.encode(value, context, progress)
    layout = payload.layout
    regions: list[Region] = []
    if layout.size_bytes:
        payload.write_to(Pieces(layout.size_bytes, regions.append))
    region = regions[0] if regions else Region.allocate(0)
    details = Details(fields=payload.fields)
    return decoder.read_copy(Copy("", region, layout, details, progress), False)


def give_back(holder: list[Any], size_bytes: int) -> None:
    """Drops a value of that size from its holder. Allocators would keep its pages for later."""
    if size_bytes >= _ALWAYS_RETURNED_BYTES:
        trim_on_free(True)
        try:
            _drop_and_trim(holder)
        finally:
            trim_on_free(False)
    elif size_bytes >= WORTH_RETURNING_BYTES and _allowance.take():
        _drop_and_trim(holder)


def _drop_and_trim(holder: list[Any]) -> None:
    started = time.monotonic()
    holder.clear()
    gc.collect()  # a model is full of cycles
    large.sweep()
    if pyarrow := sys.modules.get("pyarrow"):
        pyarrow.default_memory_pool().release_unused()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    trim_heap()
    _allowance.cost_s = time.monotonic() - started
