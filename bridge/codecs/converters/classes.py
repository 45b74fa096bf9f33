"""Enums, dataclasses, mappings, and subclasses of plain types, such as named tuples.

An object is made again from its state, with no call of its class's constructor or other methods.
"""

import dataclasses
import enum
import inspect
from collections.abc import Mapping, Sequence
from functools import lru_cache
from importlib import import_module
from typing import Any, NamedTuple

from bridge.codecs.converters import class_names, mappings, own_say, pickled
from bridge.codecs.converters.instances import BASES, base_of, can_be_made, set_state, state_of
from bridge.codecs.interface import Annotated, Reading, Writing, require
from bridge.errors import BridgeError, UnsupportedType


class _Class(NamedTuple):
    base: Any  # one of `BASES`, or `object`
    fields: tuple[str, ...] | None  # of a dataclass or a named tuple
    is_mapping: bool


@lru_cache(maxsize=1024)
def _examine(kind: type) -> _Class | None:
    """None for a class whose objects may be more than data. A reader asks this too."""
    base = base_of(kind)
    fields = inspect.getattr_static(kind, "_fields", None) if base is tuple else None
    if inspect.getattr_static(kind, "__dataclass_fields__", None) is not None:
        fields = tuple(field.name for field in dataclasses.fields(kind))
    found = _Class(base, fields and tuple(fields), Mapping in kind.__mro__)
    is_data = base is not object or fields is not None or found.is_mapping
    if not is_data or enum.Enum in kind.__mro__:
        return None
    return found if _is_struct(kind) or can_be_made(kind) else None


def _is_struct(kind: type) -> bool:
    """A named tuple in native code, such as `torch.max` returns."""
    return "n_sequence_fields" in vars(kind) and inspect.isbuiltin(kind.__new__)


def split(x: Any, writing: Writing) -> Annotated | None:
    kind: type = type(x)
    if isinstance(x, enum.Enum):
        return _split_member(x, writing)
    if (known := _examine(kind)) is None:
        return None
    if _is_struct(kind):
        return Annotated("class.struct", tuple(x), (_name(kind, True), x.__reduce__()[1][1]))
    if say := own_say.of(kind):
        raise UnsupportedType(
            f"{kind.__name__} has {say}, which only pickling follows: connect with pickle=True, "
            "register the class with bridge.register, or put its plain contents"
        )
    is_dataclass = known.base is object and not known.is_mapping
    name = _name(kind, has_plain_form=not is_dataclass)
    state = state_of(x)
    if is_dataclass:
        plain = {field: state.pop(field) for field in known.fields or () if field in state}
    elif known.base is object:
        plain = mappings.items_of(x, state)
    else:
        plain = BASES[known.base].plain(x)
    detail = name, known.fields, state, *_source_of(kind, writing)
    return Annotated("class.dataclass" if is_dataclass else "class.instance", plain, detail)


def _source_of(kind: type, writing: Writing) -> tuple[bytes, ...]:
    """For a reader that lacks the class and allows pickles. Empty bytes say to import it."""
    definition = writing.definition_of(kind)
    return () if definition is None else (definition,)


def _find(name: str, sources: Sequence[bytes], reading: Reading) -> type | None:
    kind = class_names.find(name)
    if kind or not (sources and reading.context.may_pickle and reading.is_trusted):
        return kind
    try:
        if sources[0]:
            defined: type = pickled.load_definition(name, sources[0])
            return defined
        import_module(name.partition(":")[0])
    except (ImportError, BridgeError):  # so it is as for any reader that lacks the class
        return None
    return class_names.find(name)


def _name(kind: type, has_plain_form: bool) -> str:
    if class_names.find(name := class_names.name_of(kind)) is kind:
        return name
    if has_plain_form:
        return class_names.local_name_of(kind)
    raise UnsupportedType(
        f"no reader could find the class {name}: define it at the top level of a module, "
        "or register it with bridge.register"
    )


def _missing(name: str) -> UnsupportedType:
    module = name.partition(":")[0][:100]
    remedy = "define it" if module == "__main__" else f"import {module!r}"
    return UnsupportedType(
        f"the value has an object of the class {name[:200]!r}, which this process has not "
        f"loaded: {remedy} first, since data never causes an import"
    )


def _dataclass(plain: Any, detail: Any, reading: Reading) -> Any:
    name, fields, state, *sources = detail
    if (kind := _find(name, sources, reading)) is None:
        raise _missing(name)
    if (known := _examine(kind)) is None or known != _Class(object, fields, False):
        raise UnsupportedType(
            f"the value has a dataclass {name[:200]!r} with the fields {fields}, and this "
            f"process's class has {known and known.fields}"
        )
    return set_state(known.base.__new__(kind), plain | state)


def _instance(plain: Any, detail: Any, reading: Reading) -> Any:
    """Without its class, it stays the plain value."""
    name, fields, state, *sources = detail
    kind = _find(name, sources, reading)
    if kind is None or (known := _examine(kind)) is None or known.fields != fields:
        return plain
    new = known.base.__new__
    if known.base is object:
        return set_state(new(kind), state) if known.is_mapping else plain
    if type(plain) is not known.base:
        return plain
    if (fill := BASES[known.base].fill) is None:
        return set_state(new(kind, plain), state)
    fill(x := new(kind), plain)
    return set_state(x, state)


def _struct(plain: Any, detail: Any, _: Reading) -> Any:
    kind = class_names.find(detail[0])
    return kind(plain, detail[1]) if kind and _is_struct(kind) else plain


def _size(plain: Any, *_: object) -> Any:
    """PyTorch's, which is not worth importing PyTorch for."""
    return (class_names.find("torch:Size") or tuple)(plain)


def _split_member(x: enum.Enum, writing: Writing) -> Annotated:
    base = base_of(type(x))
    is_plain_too = base is not object
    if is_plain_too:
        plain = BASES[base].plain(x)
    else:
        plain = x.value if type(x.value) in (bool, int, float, str) else x.name
    key = x.value if isinstance(x, enum.Flag) else x.name
    detail = _name(type(x), is_plain_too), key, is_plain_too, *_source_of(type(x), writing)
    return Annotated("class.enum", plain, detail)


def _member(plain: Any, detail: Any, reading: Reading) -> Any:
    name, key, is_plain_too, *sources = detail
    if (kind := _find(name, sources, reading)) is None:
        if is_plain_too:
            return plain
        raise _missing(name)
    require(enum.Enum in kind.__mro__, "a class is no enum")
    members = vars(kind)["_member_map_"]
    if enum.Flag in kind.__mro__ and type(key) is int:
        return kind(key)
    if key not in members:
        raise UnsupportedType(f"this process's enum {name[:200]!r} has no member {key!r:.80}")
    return members[key]


REBUILDERS = {
    "class.dataclass": _dataclass,
    "class.instance": _instance,
    "class.size": _size,
    "class.struct": _struct,
    "class.enum": _member,
}
