"""Reads a function's loaded code: what it does, and which variables it reads and writes."""

import dis
import marshal
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Literal, NamedTuple

from bridge.dependencies.hashing import digest_of

# Methods that only add to a container
ADDERS = frozenset({"add", "append", "appendleft", "extend", "update"})

_MOST_SUMMARIES = 8192
_LAYOUT_ONLY = {"NOP", "EXTENDED_ARG", "PUSH_NULL", "NOT_TAKEN"}
_CLASS_NOTES = {"__doc__", "__firstlineno__", "__qualname__"}
# Which of these the compiler chooses depends on the lines, or on the rest of the file.
_SAME_AS = {
    "LOAD_METHOD": ("LOAD_ATTR",),
    "LOAD_SMALL_INT": ("LOAD_CONST",),
    "LOAD_FAST_CHECK": ("LOAD_FAST",),
    "LOAD_FAST_BORROW": ("LOAD_FAST",),
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}
_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_CELL_LOADS = {"LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}
_SIMPLE_LOADS = {"LOAD_CONST", "LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL"}
_SHARED_STORES = {"STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "DELETE_GLOBAL", "DELETE_ATTR"}


class Step(NamedTuple):
    """From a value to a part of it: `x.key`, `x[key]` or `x / key`."""

    kind: Literal["attribute", "item", "join"]
    key: Any


Steps = tuple[Step, ...]


class Import(NamedTuple):
    """An import statement inside a function."""

    module: str
    names: tuple[str, ...] | None
    level: int


class Read(NamedTuple):
    scope: Literal["global", "closure", "first", "import"]  # `first` is the first parameter
    root: Any  # a name, or an `Import`
    steps: Steps = ()


@dataclass(slots=True)
class Summary:
    """Of a function, together with the functions and classes that are defined inside it."""

    code: CodeType
    digest: bytes = b""  # which leaves out line numbers and docstrings
    reads: dict[str, list[Read]] = field(default_factory=dict)  # by scope
    written: set[str] = field(default_factory=set)  # the variables and attributes that it changes
    names: set[str] = field(default_factory=set)  # of all the globals and attributes in it
    strings: list[str] = field(default_factory=list)
    code_ids: set[int] = field(default_factory=set)


class _Instruction(NamedTuple):
    operation: str
    argument: Any


_END = _Instruction("", None)
_summaries: dict[int, Summary] = {}  # by the id of the code, which each keeps alive


def summarize(code: CodeType) -> Summary:
    if summary := _summaries.get(id(code)):
        return summary
    summary = Summary(code)
    scope = {name: Read("closure", name) for name in code.co_freevars}
    if code.co_argcount:
        scope[code.co_varnames[0]] = Read("first", code.co_varnames[0])
    summary.digest = _read_code(code, scope, summary)
    if "super" in summary.names and code.co_argcount:
        _add(summary, Read("first", code.co_varnames[0]))
    summary.strings = list(dict.fromkeys(summary.strings))
    if len(_summaries) >= _MOST_SUMMARIES:
        _summaries.clear()
    _summaries[id(code)] = summary
    return summary


def _read_code(code: CodeType, scope: dict[str, Read], summary: Summary) -> bytes:
    """Adds what the code does to the summary, and gives its digest."""
    instructions, handlers = _normalize(code)
    summary.code_ids.add(id(code))
    summary.names.update(code.co_names)
    _bind_imports(instructions, scope, summary)
    _find_uses(code, instructions, scope, summary)
    described = []
    for operation, argument in instructions:
        if isinstance(argument, CodeType):
            inner = {name: scope[name] for name in argument.co_freevars if name in scope}
            described.append((operation, _read_code(argument, inner, summary)))
            continue
        if operation in ("LOAD_CONST", "RETURN_CONST"):
            summary.strings += _strings_in(argument)
        described.append((operation, _constant(argument)))
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return digest_of(marshal.dumps((counts, parameters, described, handlers), 2))


def _constant(value: Any) -> Any:
    """In a form that is marshalled alike in every process."""
    if isinstance(value, frozenset):
        return [sorted(marshal.dumps(_constant(item), 2) for item in value)]
    if isinstance(value, tuple):
        return tuple(map(_constant, value))
    return [value.start, value.stop, value.step] if isinstance(value, slice) else value


def _strings_in(constant: Any) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, tuple | frozenset):
        yield from sorted(text for item in constant for text in _strings_in(item))


def _normalize(code: CodeType) -> tuple[list[_Instruction], list[tuple[int, ...]]]:
    """Its instructions and exception handlers, as they would be however it were laid out."""
    bytecode = dis.Bytecode(code)
    instructions: list[_Instruction] = []
    positions = {}  # by offset
    jumps = []
    for found in bytecode:
        positions[found.offset] = len(instructions)
        if found.opname in _LAYOUT_ONLY:
            continue
        if found.opcode in dis.hasjrel:
            jumps.append(len(instructions))
        if found.opname == "STORE_NAME" and found.argval in _CLASS_NOTES:
            instructions[-1] = _Instruction(instructions[-1].operation, None)
        instructions += _translate(found, code)
    for at in jumps:
        instructions[at] = instructions[at]._replace(argument=positions[instructions[at].argument])
    end = len(instructions)
    handlers = [
        (*(positions.get(at, end) for at in (entry.start, entry.end, entry.target)), entry.depth)
        for entry in bytecode.exception_entries  # type: ignore[attr-defined]
    ]
    return instructions, [handler for handler in handlers if handler[0] != handler[1]]


def _translate(found: dis.Instruction, code: CodeType) -> Iterator[_Instruction]:
    operations = _SAME_AS.get(found.opname, (found.opname,))
    if len(operations) > 1:
        yield from map(_Instruction, operations, found.argval)
    elif found.opname == "BINARY_SUBSCR":
        yield _Instruction("BINARY_OP", "[]")
    elif found.opname == "BINARY_OP":
        yield _Instruction("BINARY_OP", found.argrepr)
    elif found.opcode in dis.hasconst:
        yield _Instruction(found.opname, code.co_consts[found.arg or 0])
    elif found.opcode in (*dis.hasname, *dis.haslocal, *dis.hasfree, *dis.hasjrel):
        yield _Instruction(operations[0], found.argval)
    else:
        yield _Instruction(operations[0], found.arg)


def _bind_imports(
    instructions: list[_Instruction], scope: dict[str, Read], summary: Summary
) -> None:
    """Notes which of the local variables stand for what the function imports."""
    statement = None
    steps: Steps = ()
    for at, (operation, argument) in enumerate(instructions):
        if operation == "IMPORT_NAME":
            statement = Import(
                argument, instructions[at - 1].argument, instructions[at - 2].argument
            )
            steps = ()
        elif statement and operation == "IMPORT_FROM":
            steps = (*(() if statement.names else steps), Step("attribute", argument))
        elif statement and operation.startswith("STORE_"):
            read = Read("import", statement, steps)
            if operation in ("STORE_FAST", "STORE_DEREF") and argument not in scope:
                scope[argument] = read
            else:
                _add(summary, read)
            statement = statement if statement.names else None
        elif operation == "POP_TOP" and statement and statement.names:
            statement = None


def _find_uses(
    code: CodeType, instructions: list[_Instruction], scope: dict[str, Read], summary: Summary
) -> None:
    cells = {*code.co_cellvars, *code.co_freevars}  # LOAD_FAST passes such a one to a closure
    padded = [*instructions, *[_END] * 4]
    for at, (operation, name) in enumerate(instructions):
        if operation in _SHARED_STORES and not (operation == "STORE_DEREF" and name not in scope):
            summary.written.add(name)
        if operation in _GLOBAL_LOADS:
            root = Read("global", name)
        elif operation in _CELL_LOADS or (operation == "LOAD_FAST" and name not in cells):
            if name not in scope:
                continue
            root = scope[name]
        else:
            continue
        steps, end = _follow(padded, at + 1)
        attributes = [name, *(key for kind, key in steps if kind == "attribute")]
        following = padded[end : end + 4]
        if _stores_item(following):
            summary.written.add(attributes[-1])
        elif not (_stores_attribute(following) or (not steps and _bumps(name, following))):
            if len(attributes) > 1 and attributes[-1] in ADDERS:
                summary.written.add(attributes[-2])
            _add(summary, root._replace(steps=root.steps + steps))


def _add(summary: Summary, read: Read) -> None:
    reads = summary.reads.setdefault(read.scope, [])
    if read not in reads:
        reads.append(read)


def _follow(instructions: list[_Instruction], at: int) -> tuple[Steps, int]:
    """The steps that are taken from a value that has just been loaded, and where they end."""
    steps = []
    while True:
        (operation, argument), after = instructions[at : at + 2]
        is_key = operation == "LOAD_CONST" and type(argument) in (str, int)
        if operation == "LOAD_ATTR":
            steps.append(Step("attribute", argument))
            at += 1
        elif is_key and after in (("BINARY_OP", "[]"), ("BINARY_OP", "/")):
            steps.append(Step("item" if after[1] == "[]" else "join", argument))
            at += 2
        else:
            return tuple(steps), at


# A value that the code only writes to cannot affect its result.


def _stores_item(following: list[_Instruction]) -> bool:
    """As in `x[key] = y` or `x[key] += y`."""
    key, first, second, third = following
    is_bump = first == second == ("COPY", 2) and third == ("BINARY_OP", "[]")
    return key.operation in _SIMPLE_LOADS and (first.operation == "STORE_SUBSCR" or is_bump)


def _stores_attribute(following: list[_Instruction]) -> bool:
    """As in `x.name = y` or `x.name += y`."""
    first, second = following[:2]
    return first.operation == "STORE_ATTR" or (
        first == ("COPY", 1) and second.operation == "LOAD_ATTR"
    )


def _bumps(name: str, following: list[_Instruction]) -> bool:
    """As in `x += 1`."""
    amount, operator, store, _ = following
    return (
        amount.operation in _SIMPLE_LOADS
        and operator.operation == "BINARY_OP"
        and store in (("STORE_GLOBAL", name), ("STORE_DEREF", name))
    )
