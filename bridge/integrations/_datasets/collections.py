"""What takes the place of a dataset's large lists and dicts.

Their items can be changed, but not they themselves. A copy or an ordinary pickle of one is a plain
container again.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from copy import deepcopy
from itertools import chain
from typing import Any, NamedTuple, NoReturn

from bridge._native import RecordMapReader
from bridge.codecs.converters.record_map import RecordMap
from bridge.codecs.converters.records import Records
from bridge.integrations._datasets.blobs import Blob
from bridge.integrations._datasets.items import Chunks, Items


class Keys(NamedTuple):
    chunks: Chunks
    table: Blob


def _refusing(verb: str) -> Callable[..., NoReturn]:
    def refuse(self: "SharedRecords | SharedMap", *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"cannot {verb} {self.path}, since share_dataset has made it read-only: change a copy "
            f"of it, or leave it out with share_dataset(dataset, exclude=[{_name_in(self.path)!r}])"
        )

    return refuse


def _name_in(path: str) -> str:
    """Its last attribute."""
    return path.rpartition(".")[2].partition("[")[0]


class SharedRecords(Records[Any]):
    __slots__ = ("_items", "_kind", "_positions", "path")

    def __init__(self, path: str, kind: type[Any], items: Items) -> None:
        """`kind` is `list` or `tuple`."""
        super().__init__(())
        self.path = path
        self._kind = kind
        self._items = items
        self._positions = range(items.length)

    def as_reference(self) -> Any:
        return SharedRecords, (self.path, self._kind, self._items)

    def __len__(self) -> int:
        return self._items.length

    def __getitem__(self, index: Any) -> Any:
        try:
            found = self._positions[index]
        except (IndexError, TypeError) as error:
            raise type(error)(f"{self.path}[{index!r:.60}]: {_as_for_a_list(error)}") from None
        if type(found) is int:
            return self._items.item(found)
        return self._kind(map(self._items.item, found))

    def __iter__(self) -> Iterator[Any]:
        return map(self._items.item, self._positions)

    def copy(self) -> Any:
        return self._kind(self)

    __copy__ = _source = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return deepcopy(self.copy(), memo)

    def __reduce__(self) -> Any:
        return self._kind, (list(self),)

    def __eq__(self, other: object) -> bool:
        return self is other or bool(self.copy() == other)

    def __add__(self, other: Any) -> Any:
        return self.copy() + other

    def __radd__(self, other: Any) -> Any:
        return other + self.copy()

    def __mul__(self, count: int) -> Any:
        return self.copy() * count

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return f"<bridge.Records of {len(self)} items>"

    __setitem__ = _refusing("set an item of")
    __iadd__ = __imul__ = append = extend = insert = _refusing("add to")
    __delitem__ = clear = pop = remove = _refusing("remove from")
    reverse = sort = _refusing("reorder")


def _as_for_a_list(error: Exception) -> str:
    return str(error).replace("range object", "list").replace("range indices", "list indices")


class SharedMap(RecordMap[Any, Any]):
    __slots__ = ("_defaults", "_items", "_key_reader", "_keys", "path")

    def __init__(self, path: str, defaults: dict[Any, Any], keys: Keys, items: Items) -> None:
        """`defaults` is of the original's type. A `defaultdict` adds its missing keys to it."""
        super().__init__()
        self.path = path
        self._defaults = defaults
        self._keys = keys
        self._items = items
        self._key_reader = RecordMapReader(keys.chunks.reader(), keys.table.region, None)

    def as_reference(self) -> Any:
        return SharedMap, (self.path, self._defaults, self._keys, self._items)

    def __len__(self) -> int:
        return self._items.length + len(self._defaults)

    def __getitem__(self, key: Any) -> Any:
        position = self._key_reader.position_of(key)
        return self._defaults[key] if position is None else self._items.item(position)

    def get(self, key: Any, default: Any = None) -> Any:
        position = self._key_reader.position_of(key)
        return self._defaults.get(key, default) if position is None else self._items.item(position)

    def __contains__(self, key: object) -> bool:
        return self._key_reader.has(key) or key in self._defaults

    def __iter__(self) -> Iterator[Any]:
        return chain(map(self._key_reader.key_at, range(self._items.length)), self._defaults)

    def __reversed__(self) -> Iterator[Any]:
        positions = reversed(range(self._items.length))
        return chain(reversed(self._defaults), map(self._key_reader.key_at, positions))

    def _values(self) -> Iterator[Any]:
        return chain(map(self._items.item, range(self._items.length)), self._defaults.values())

    def _getter(self) -> Callable[[Any, Any], Any]:
        return self.get

    def copy(self) -> Any:
        plain = self._defaults.copy()
        plain.clear()
        plain.update(self.items())
        return plain

    __copy__ = _source = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return deepcopy(self.copy(), memo)

    def __reduce__(self) -> Any:
        defaults = self._defaults
        arguments = (defaults.default_factory,) if isinstance(defaults, defaultdict) else ()
        return type(defaults), arguments, None, None, iter(self.items())

    def __or__(self, other: Any) -> Any:
        return self.copy() | other

    def __ror__(self, other: Any) -> Any:
        return other | self.copy()

    def __repr__(self) -> str:
        return f"<bridge.RecordMap of {len(self)} entries>"

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    __setitem__ = __ior__ = update = _refusing("set an entry of")
    __delitem__ = clear = pop = popitem = _refusing("remove from")
    move_to_end = _refusing("reorder")
