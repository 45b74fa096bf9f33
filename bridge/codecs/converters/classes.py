"""Enums, dataclasses, mappings, and subclasses of plain types, such as named tuples.

An object is made again from its state, with no call of its class's constructor or other methods.
"""

import dataclasses
import enum
import inspect
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from functools import lru_cache
from types import MemberDescriptorType
from typing import Any, NamedTuple

from bridge.codecs.converters import class_names
from bridge.codecs.interface import Annotated, Reading, require
from bridge.errors import UnsupportedType

_ITSELF = "itself"  # the state of a dict that is its own `__dict__`


class _Base(NamedTuple):
    plain: Callable[[Any], Any]  # an object's contents, as the base type itself
    fill: Callable[[Any, Any], object] | None = None  # None if `__new__` takes the contents


def _fill_ordered(x: Any, plain: Any) -> None:
    for key, value in plain.items():
        OrderedDict.__setitem__(x, key, value)


_BASES: dict[type, _Base] = {
    OrderedDict: _Base(lambda x: OrderedDict(OrderedDict.items(x)), _fill_ordered),
    defaultdict: _Base(
        lambda x: defaultdict(x.default_factory, dict.items(x)),
        lambda x, plain: defaultdict.__init__(x, plain.default_factory, plain),
    ),
    dict: _Base(lambda x: dict(dict.items(x)), dict.update),
    list: _Base(list.copy, list.extend),
    set: _Base(lambda x: set(set.__iter__(x)), set.update),
    deque: _Base(
        lambda x: deque(deque.__iter__(x), x.maxlen),
        lambda x, plain: deque.__init__(x, plain, plain.maxlen),
    ),
    bytearray: _Base(lambda x: bytearray(memoryview(x)), bytearray.extend),
    tuple: _Base(lambda x: tuple(tuple.__iter__(x))),
    frozenset: _Base(lambda x: frozenset(frozenset.__iter__(x))),
    str: _Base(str.__str__),
    bytes: _Base(lambda x: bytes(memoryview(x))),
    int: _Base(int.__int__),
    float: _Base(float.__float__),
    complex: _Base(complex.__complex__),
}


def _base_of(kind: type) -> type | None:
    return next((own for own in kind.__mro__ if own in _BASES), None)


class _Class(NamedTuple):
    base: Any  # one of `_BASES`, or `object`
    fields: tuple[str, ...] | None  # of a dataclass or a named tuple
    is_mapping: bool


@lru_cache(maxsize=1024)
def _examine(kind: type) -> _Class | None:
    """None for a class whose objects may be more than data. A reader asks this too."""
    base: Any = _base_of(kind) or object
    fields = inspect.getattr_static(kind, "_fields", None) if base is tuple else None
    if inspect.getattr_static(kind, "__dataclass_fields__", None) is not None:
        fields = tuple(field.name for field in dataclasses.fields(kind))
    found = _Class(base, fields and tuple(fields), Mapping in kind.__mro__)
    is_data = base is not object or fields is not None or found.is_mapping
    if not is_data or inspect.getattr_static(kind, "__del__", None) or enum.Enum in kind.__mro__:
        return None
    try:
        if not _is_struct(kind):
            base.__new__(kind)
    except TypeError:  # it has state in native code
        return None
    return found


def _is_struct(kind: type) -> bool:
    """A named tuple in native code, such as `torch.max` returns."""
    return "n_sequence_fields" in vars(kind) and inspect.isbuiltin(kind.__new__)


def split(x: Any) -> Annotated | None:
    kind: type = type(x)
    if isinstance(x, enum.Enum):
        return _split_member(x)
    if (known := _examine(kind)) is None:
        return None
    if _is_struct(kind):
        return Annotated("class.struct", tuple(x), (_name(kind, True), x.__reduce__()[1][1]))
    state = _state_of(x)
    if known.base is not object:
        plain = _BASES[known.base].plain(x)
    elif known.is_mapping:
        plain = dict(x.items())
    else:
        plain = {name: state.pop(name) for name in known.fields or () if name in state}
        return Annotated("class.dataclass", plain, (_name(kind, False), known.fields, state))
    return Annotated("class.instance", plain, (_name(kind, True), known.fields, state))


def _name(kind: type, has_plain_form: bool) -> str:
    if class_names.find(name := class_names.name_of(kind)) is kind:
        return name
    if has_plain_form:
        return class_names.local_name_of(kind)
    raise UnsupportedType(
        f"no reader could find the class {name}: define it at the top level of a module, "
        "or register it with bridge.register"
    )


def _state_of(x: Any) -> Any:
    if getattr(x, "__dict__", None) is x:
        return _ITSELF
    state: Any = object.__getstate__(x)
    own, slots = state if type(state) is tuple else (state, None)
    both = {**(own or {}), **(slots or {})}
    both.pop("__orig_class__", None)  # `typing` leaves it on the object of a generic class
    return both


def _set_state(x: Any, state: Any) -> Any:
    if state == _ITSELF:
        object.__setattr__(x, "__dict__", x)
        return x
    for name, value in state.items():
        slot = next((vars(own)[name] for own in type(x).__mro__ if name in vars(own)), None)
        if type(slot) is MemberDescriptorType:
            slot.__set__(x, value)
        else:
            object.__getattribute__(x, "__dict__")[name] = value
    return x


def _missing(name: str) -> UnsupportedType:
    module = name.partition(":")[0][:100]
    remedy = "define it" if module == "__main__" else f"import {module!r}"
    return UnsupportedType(
        f"the value has an object of the class {name[:200]!r}, which this process has not "
        f"loaded: {remedy} first, since data never causes an import"
    )


def _dataclass(plain: Any, detail: Any, _: Reading) -> Any:
    name, fields, state = detail
    if (kind := class_names.find(name)) is None:
        raise _missing(name)
    if (known := _examine(kind)) is None or known != _Class(object, fields, False):
        raise UnsupportedType(
            f"the value has a dataclass {name[:200]!r} with the fields {fields}, and this "
            f"process's class has {known and known.fields}"
        )
    return _set_state(known.base.__new__(kind), plain | state)


def _instance(plain: Any, detail: Any, _: Reading) -> Any:
    """Without its class, it stays the plain value."""
    name, fields, state = detail
    kind = class_names.find(name)
    if kind is None or (known := _examine(kind)) is None or known.fields != fields:
        return plain
    new = known.base.__new__
    if known.base is object:
        return _set_state(new(kind), state) if known.is_mapping else plain
    if type(plain) is not known.base:
        return plain
    if (fill := _BASES[known.base].fill) is None:
        return _set_state(new(kind, plain), state)
    fill(x := new(kind), plain)
    return _set_state(x, state)


def _struct(plain: Any, detail: Any, _: Reading) -> Any:
    kind = class_names.find(detail[0])
    return kind(plain, detail[1]) if kind and _is_struct(kind) else plain


def _size(plain: Any, *_: object) -> Any:
    """PyTorch's, which is not worth importing PyTorch for."""
    return (class_names.find("torch:Size") or tuple)(plain)


def _split_member(x: enum.Enum) -> Annotated:
    if base := _base_of(type(x)):
        plain = _BASES[base].plain(x)
    else:
        plain = x.value if type(x.value) in (bool, int, float, str) else x.name
    key = x.value if isinstance(x, enum.Flag) else x.name
    return Annotated("class.enum", plain, (_name(type(x), bool(base)), key, bool(base)))


def _member(plain: Any, detail: Any, _: Reading) -> Any:
    name, key, is_plain_too = detail
    if (kind := class_names.find(name)) is None:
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
