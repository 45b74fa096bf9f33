"""What a function's code or a class reaches through globals. It is worked out once.

After that, only its guards are checked: that each object it came from is still the same one.
Variables whose values can change in place are left to the caller, who reads them every time.
"""

import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from operator import call, eq
from types import CodeType, FunctionType, ModuleType
from typing import Any

from bridge._native import are_same
from bridge.dependencies import libraries, values
from bridge.dependencies.bytecode import Import, Read, Steps, Summary, summarize
from bridge.dependencies.hashing import digest_of, text_digest
from bridge.dependencies.kinds import Absent, is_code, is_frozen, users_function
from bridge.dependencies.steps import follow, in_module, spell
from bridge.dependencies.walk import Part, Variable, Walk

_KEPT = "__bridge_reaches__"  # in a module's globals, so that they end with the module
_MOST_KEPT = 256
_CLASS_DATA = {"__pydantic_fields__", "__struct_defaults__", "__struct_fields__", "_member_map_"}
_CLASS_NOTES = re.compile(r"__.*__|_[a-z0-9_]+_|_abc_impl")
_BY_TEXT = {"eval", "exec", "execute", "globals", "query", "sql"}  # may find a global by its name
_PARSERS = {"parse_args", "parse_known_args"}
_IMPORTERS = {"import_module", "__import__"}


class Reach(Walk):
    def __init__(self, ignore: frozenset[str]) -> None:
        super().__init__(ignore)
        self.digest = b""
        self.live: list[Variable] = []  # which are no part of the digest
        self.closure_reads: list[tuple[int, Steps]] = []  # each with the number of its cell
        self.written: set[str] = set()
        self.sources: set[str] = set()  # the files of its modules
        self.imports_by_name = False  # it may load code that it does not name
        self._frozen: list[tuple[Variable, Any, Part]] = []
        self._settled: list[tuple[Variable, Any, Part]] = []  # those of them that are guarded
        self._getters: list[Callable[[], Any]] = []
        self._objects: list[Any] = []
        self._measures: list[Callable[[], Any]] = []
        self._sizes: list[Any] = []

    def holds(self) -> bool:
        if not are_same(self._getters, self._objects):
            return False
        return not self._measures or all(map(eq, map(call, self._measures), self._sizes))

    def reassigned(self) -> list[str]:
        """The variables in its digest that have since been given other values."""
        changed = (own for own in self._settled if own[0].get() is not own[1])
        return [
            part.name
            for variable, base, part in changed
            if base is not Absent and _digest_now(variable) != part.digest
        ]

    def _guard(self, get: Callable[[], Any], found: Any) -> None:
        self._getters.append(get)
        self._objects.append(found)

    def _guard_names(self, namespace: Any) -> None:
        self._measures.append(partial(len, namespace))
        self._sizes.append(len(namespace))

    def finish(self) -> None:
        super().finish()
        for variable, base, part in self._frozen:
            if is_code(base) or self.written.isdisjoint(variable.words()):
                self._guard(variable.get, base)
                self._settled.append((variable, base, part))
                self.add(part)
            else:
                self.live.append(variable)
                self.strings = [own for own in self.strings if own[0] != part.name]
        self.digest = digest_of(*self.pieces)
        self._frozen = []

    def read(self, variable: Variable) -> None:
        if self.ignore and self.is_ignored(variable):
            return
        variable, base = self._through_modules(variable)
        if not is_frozen(base):
            if variable not in self.live:
                self.live.append(variable)
            return
        value, steps = follow(base, variable.steps)
        label = spell(variable.name, steps)
        found = values.of_variable(value)
        self._frozen.append((variable, base, Part("value", label, found.digest)))
        self.take(label, found)

    def _through_modules(self, variable: Variable) -> tuple[Variable, Any]:
        """The variable as the last module on its way has it, and its value there."""
        value = variable.get()
        while issubclass(type(value), ModuleType):
            namespace = vars(value)
            if libraries.library_of(value.__name__) and "__version__" in namespace:
                self._read_version(value)
            if not variable.steps or variable.steps[0].kind != "attribute":
                break
            name = variable.steps[0].key
            get = partial(namespace.get, name, Absent)
            if in_module(value, name) is value:
                self._guard(get, get())  # in case the user puts a function there
                return variable._replace(steps=()), value
            self._guard(variable.get, value)
            variable = Variable(f"{variable.name}.{name}", id(namespace), get, variable.steps[1:])
            value = get()
        return variable, value

    def _read_version(self, module: ModuleType) -> None:
        """The one that is loaded, which need not be the one that is installed."""
        get = partial(vars(module).get, "__version__")
        part = Part("library", module.__name__, text_digest(str(get())))
        if part not in self.parts:
            self._guard(get, get())
            self.add(part)

    def enter_function(self, function: FunctionType) -> None:
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            get = partial(getattr, function, name)
            self._guard(get, get())
        super().enter_function(function)

    def enter_code(self, function: FunctionType) -> Summary:
        summary, namespace = summarize(function.__code__), function.__globals__
        name = function.__code__.co_qualname.rpartition("<locals>.")[2]
        self.add(Part("code", name, summary.digest))
        self.summaries.append(summary)
        self.written |= summary.written
        self.strings.append((name, tuple(summary.strings)))
        if isinstance(file := namespace.get("__file__"), str):
            self.sources.add(file)
        for read in summary.reads.get("global", ()):
            if read.root == "__name__":  # which a spawned process has otherwise
                self.pieces.append(text_digest(str(namespace.get("__name__")).replace("mp_", "")))
            else:
                self.read_from(namespace, read.root, read.root, read.steps)
        for read in summary.reads.get("import", ()):
            self._read_import(read, namespace)
        for name in _named_by_text(summary, namespace):
            self.read_from(namespace, name, name)
        if summary.names & _PARSERS:
            self.read_from(vars(sys), "argv", "sys.argv")
        self.imports_by_name |= bool(summary.names & _IMPORTERS)
        return summary

    def _read_import(self, read: Read, namespace: dict[str, Any]) -> None:
        """It imports a module of the user's now, but leaves a library until it is needed."""
        statement: Import = read.root
        package = statement.module.partition(".")[0]
        if not statement.level and (library := libraries.library_of(package)):
            if package == "sys":
                self.read_from(sys.modules, "sys", "sys", read.steps)
            self.meet(library, package)
            return
        try:
            module = __import__(statement.module, namespace, None, statement.names, statement.level)
        except Exception:  # the build will meet it too, if it gets there
            self.imports_by_name = True
            return
        self.read_from(sys.modules, module.__name__, module.__name__, read.steps)

    def enter_module(self, module: ModuleType) -> None:
        self._guard_names(vars(module))
        super().enter_module(module)

    def enter_class(self, kind: type) -> None:
        members = vars(kind)
        self._guard_names(members)
        self.read(Variable(kind.__name__, id(kind), partial(getattr, kind, "__bases__")))
        self.read(Variable(kind.__name__, id(kind), partial(type, kind)))
        for name in sorted(members):
            self._read_member(kind, name)

    def _read_member(self, kind: type, name: str) -> None:
        get = partial(vars(kind).get, name, Absent)
        member, label = get(), f"{kind.__name__}.{name}"
        is_descriptor = hasattr(type(member), "__get__") and name not in _CLASS_DATA
        is_note = _CLASS_NOTES.fullmatch(name) and name not in _CLASS_DATA
        if name.startswith("__annotate") or (is_note and not is_descriptor):
            return
        self.pieces.append(text_digest(name))
        if type(member) is FunctionType or not is_descriptor:
            self.read(Variable(label, id(kind), get))
            return
        self._guard(get, member)
        for function in _functions_of(member):
            self.take(label, values.of_variable(function))


def _digest_now(variable: Variable) -> bytes:
    return values.of_variable(follow(variable.get(), variable.steps)[0]).digest


def _functions_of(descriptor: Any) -> Iterator[Any]:
    """Those of a property, a static method or the like."""
    for name in ("fget", "fset", "func", "__func__", "__wrapped__"):
        try:
            function = object.__getattribute__(descriptor, name)
        except AttributeError:
            continue
        if users_function(function):
            yield function


def _named_by_text(summary: Summary, namespace: dict[str, Any]) -> list[str]:
    """The globals that a query, or a call of `globals`, may use."""
    if not summary.names & _BY_TEXT:
        return []
    words = {word for text in summary.strings for word in re.findall(r"[A-Za-z]\w*", text)}
    if "globals" in summary.names:
        public = [own for own in list(namespace.items()) if not own[0].startswith("_")]
        words.update(name for name, own in public if name.isupper() or users_function(own))
    return sorted(words & namespace.keys())


def of_code(function: FunctionType, ignore: frozenset[str]) -> Reach:
    """All functions of one code and one module have the same, whatever their closures."""
    if known := known_of(function.__code__, function.__globals__, ignore):
        return known
    reach = Reach(ignore)
    reads = reach.enter_code(function).reads.get("closure", ())
    names = function.__code__.co_freevars
    reach.closure_reads = [(names.index(read.root), read.steps) for read in reads]
    return _keep(function.__code__, function.__globals__, reach)


def known_of(
    code: CodeType | type, namespace: dict[str, Any], ignore: frozenset[str]
) -> Reach | None:
    """What was last worked out for it in that module, if that still holds."""
    reach: Reach | None = namespace.get(_KEPT, _NONE).get((id(code), ignore))
    return reach if reach is not None and reach.holds() else None


def of_class(kind: type, ignore: frozenset[str]) -> Reach:
    namespace = getattr(sys.modules.get(kind.__module__), "__dict__", {})
    if known := known_of(kind, namespace, ignore):
        return known
    reach = Reach(ignore)
    reach.meet(kind, kind.__name__)
    return _keep(kind, namespace, reach)


class _Kept(dict[Any, Reach]):
    """Each `Reach` keeps alive the code or class whose id is in its key."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Kept, ()  # for those who pickle a whole module


_NONE = _Kept()


def _keep(code: CodeType | type, namespace: dict[str, Any], reach: Reach) -> Reach:
    reach.finish()
    kept = namespace.setdefault(_KEPT, _Kept())
    if len(kept) >= _MOST_KEPT:
        kept.clear()
    kept[id(code), reach.ignore] = reach
    return reach
