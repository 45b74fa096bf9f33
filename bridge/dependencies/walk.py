"""Goes from a function to all the code that it reaches, and to the variables which that reads."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from types import CellType, FunctionType, ModuleType
from typing import Any, Literal, NamedTuple

from bridge.dependencies import libraries
from bridge.dependencies.bytecode import Steps, Summary, summarize
from bridge.dependencies.kinds import (
    Absent,
    Bound,
    Digested,
    is_frozen,
    is_users,
    users_function,
    wrapped_by,
)
from bridge.dependencies.steps import spell

OPTIONS = "__bridge_options__"  # of a memoized function. It gives what else its value depends on.


class Part(NamedTuple):
    """One thing that a build depends on, as its explanation names it."""

    kind: Literal["code", "value", "library", "option"]
    name: str
    digest: bytes


class Variable(NamedTuple):
    """A global, a closure's value, a default or an attribute, and the part of it that is used."""

    name: str
    holder: int  # the id of what has it
    get: Callable[[], Any]
    steps: Steps = ()

    def words(self) -> list[str]:
        """Its name, and those of the attributes on the way."""
        attributes = (key for kind, key in self.steps if kind == "attribute")
        return [*self.name.split("."), *attributes]


class Walk(ABC):
    """What is found goes into `pieces` in an order that depends only on the code and the values."""

    def __init__(self, ignore: frozenset[str]) -> None:
        self.ignore = ignore
        self.pieces: list[bytes] = []
        self.parts: list[Part] = []
        self.summaries: list[Summary] = []
        self.strings: list[tuple[str, tuple[Any, ...]]] = []  # with the name of what has them
        self._met: dict[Any, int] = {}  # each one's place in the queue
        self._queue: list[tuple[Any, str]] = []

    @abstractmethod
    def read(self, variable: Variable) -> None: ...

    @abstractmethod
    def enter_code(self, function: FunctionType) -> Summary:
        """Takes in its code, and the globals and imports that it uses."""

    @abstractmethod
    def enter_class(self, kind: type) -> None: ...

    def is_ignored(self, variable: Variable) -> bool:
        if not self.ignore.isdisjoint(variable.words()):
            return True
        starts = (spell(variable.name, variable.steps[:n]) for n in range(len(variable.steps) + 1))
        return not self.ignore.isdisjoint(starts)

    def add(self, part: Part) -> None:
        self.pieces.append(part.digest)
        self.parts.append(part)

    def take(self, label: str, found: Digested) -> None:
        """Follows what a value has in it."""
        if found.strings and label != "__file__":
            self.strings.append((label, found.strings))
        for thing in found.code:
            self.meet(thing, label)

    def meet(self, thing: Any, label: str) -> None:
        key: Any = thing if type(thing) is str else id(thing)
        if type(thing) is Bound:
            key = id(thing.function), id(thing.owner())
        place = self._met.setdefault(key, len(self._queue))
        self.pieces.append(place.to_bytes(4))
        if place == len(self._queue):
            self._queue.append((thing, label))

    def finish(self) -> None:
        for thing, label in self._queue:  # which grows
            if type(thing) is FunctionType:
                self.enter_function(thing)
            elif type(thing) is str:
                self.add(Part("library", thing, libraries.version_of(thing)))
            elif type(thing) is Bound:
                self._enter_method(thing, label)
            elif isinstance(thing, ModuleType):
                self.enter_module(thing)
            else:
                self.enter_class(thing)

    def enter_function(self, function: FunctionType) -> None:
        if is_users(function):
            summary = self.enter_code(function)
            if function.__closure__:
                self._read_closure(function, summary)
            if function.__defaults__ or function.__kwdefaults__:
                self._read_defaults(function)
            for name in list(vars(function)):
                if OPTIONS not in vars(function) or name == "__wrapped__":  # or `wraps` copied it
                    self.read_from(vars(function), name, f"{function.__name__}.{name}")
        else:
            self._enter_librarys(function)

    def enter_module(self, module: ModuleType) -> None:
        """For one that is used as a whole, as by `getattr`."""
        for name in sorted(vars(module)):
            if not name.startswith("_"):
                self.read_from(vars(module), name, f"{module.__name__}.{name}")

    def read_from(
        self, namespace: Mapping[str, Any], name: str, label: str, steps: Steps = ()
    ) -> None:
        self.read(Variable(label, id(namespace), partial(namespace.get, name, Absent), steps))

    def read_owner(self, method: Any, owner: Any, label: str) -> None:
        """Those attributes of its object that a method names."""
        function = users_function(method)
        if function is None:
            self.read(Variable(label, id(owner), lambda: owner))
        while function:  # a decorator of the user's wraps another
            for read in summarize(function.__code__).reads.get("first", ()):
                self.read(Variable(label, id(owner), lambda: owner, read.steps))
            function = users_function(wrapped_by(function))

    def _enter_method(self, method: Bound, label: str) -> None:
        self.read(Variable(label, id(method.function), lambda: method.function))
        self.read_owner(method.function, method.owner(), label.rpartition(".")[0] or label)

    def _read_closure(self, function: FunctionType, summary: Summary) -> None:
        names, cells = function.__code__.co_freevars, function.__closure__ or ()
        for read in summary.reads.get("closure", ()):
            cell = cells[names.index(read.root)]
            self.read(Variable(read.root, id(cell), partial(contents_of, cell), read.steps))

    def _read_defaults(self, function: FunctionType) -> None:
        code = function.__code__
        defaults = partial(getattr, function, "__defaults__")
        names = code.co_varnames[: code.co_argcount]
        for back, name in enumerate(names[::-1][: len(defaults() or ())], 1):
            self.read(Variable(name, id(function), partial(_item_of, defaults, -back)))
        for name in function.__kwdefaults__ or ():
            self.read_from(function.__kwdefaults__ or {}, name, name)

    def _enter_librarys(self, function: FunctionType) -> None:
        """It counts by its name, and by what a library has wrapped or enclosed in it."""
        module_name = function.__globals__.get("__name__")
        name = f"{module_name}:{function.__code__.co_qualname}\0"
        self.pieces.append(name.encode(errors="surrogatepass"))
        self.meet(libraries.library_of(module_name, function.__globals__), "")
        is_wrapper = "__wrapped__" in vars(function)
        for attribute in ("__wrapped__", "registry"):
            if attribute in vars(function):
                self.read_from(vars(function), attribute, function.__name__)
        if OPTIONS in vars(function):
            label = f"the options of {function.__name__}"
            self.read(Variable(label, id(function), vars(function)[OPTIONS]))
        if is_wrapper and not users_function(function):
            return
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            if not is_wrapper or is_frozen(contents_of(cell)):  # a wrapper's others are its cache
                self.read(Variable(name, id(cell), partial(contents_of, cell)))


def contents_of(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return Absent


def _item_of(get: Callable[[], Any], index: int) -> Any:
    items = get() or ()
    return items[index] if len(items) >= -index else Absent
