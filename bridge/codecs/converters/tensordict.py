"""A `TensorDict` of tensors."""

from typing import Any

from tensordict import TensorDict

from bridge.codecs.converters import attributes
from bridge.codecs.interface import Annotated, Reading, Writing


def split(x: Any, _: Writing) -> Annotated | None:
    if type(x) is not TensorDict:
        return None
    names = x.names if any(x.names) else None
    detail = x.batch_size, x.device, names, x.is_locked
    bare = Annotated("tensordict.dict", dict(x.items()), detail)
    extra = {key: value for key, value in vars(x).items() if not key.startswith("_")}
    return attributes.annotate(bare, extra) if extra else bare


def _tensordict(plain: Any, detail: Any, reading: Reading) -> Any:
    if reading.choice.tensors not in (None, "torch"):
        return plain
    batch_size, device, names, is_locked = detail
    return TensorDict(plain, batch_size, device, names, lock=is_locked)


REBUILDERS = {"tensordict.dict": _tensordict}
