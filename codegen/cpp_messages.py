"""Each request and result, and a handle's descriptor, as a C++ struct."""

import json

import msgspec
from msgspec import inspect

from bridge.wire import messages as m
from bridge.wire.descriptor import Details, Layout
from bridge.wire.operations import BY_REQUEST, OPERATIONS
from codegen.cpp_tables import header

_KEYWORDS = {"mutable"}
_PREAMBLE = """\
// A value that stays as MessagePack. It is empty if it was left out.
struct Encoded {
  std::string bytes;
};

// `each_field` calls `visit(key, field, has_its_default)` for each field of a message."""


class _Writer:
    def __init__(self) -> None:
        self.structs: dict[type, str] = {}  # each after those that it uses
        self._begun: set[type] = set()

    def type_of(self, found: inspect.Type) -> str:
        match found:
            case inspect.BoolType():
                return "bool"
            case inspect.IntType(ge=least):
                return "int64_t" if least and least < 0 else "uint64_t"
            case inspect.FloatType():
                return "double"
            case inspect.StrType() | inspect.LiteralType():
                return "std::string"
            case inspect.UnionType(types=(first, inspect.NoneType())):
                return f"std::optional<{self.type_of(first)}>"
            case inspect.VarTupleType(item_type=inspect.IntType()):  # a shape, or strides
                return "std::vector<int64_t>"
            case inspect.ListType(item_type=inspect.IntType()):
                return "std::vector<uint64_t>"
            case inspect.StructType(array_like=False):
                self.add(found)
                return found.cls.__name__
        return "Encoded"

    def add(self, struct: inspect.StructType) -> None:
        cls = struct.cls
        if cls in self._begun:
            return
        self._begun.add(cls)
        operation = BY_REQUEST.get(cls) if issubclass(cls, m.Request) else None
        is_request = operation is not None
        members, visits = [], []
        if operation:
            result = self.type_of(inspect.type_info(operation.result))
            members += [
                f"using Result = {result};",
                f'static constexpr const char* kOp = "{struct.tag}";',
            ]
            visits += ['visit("op", kOp, false);', "Request::each_field(self, visit);"]
        for field in struct.fields:
            if is_request and field.name in m.Request.__struct_fields__:
                continue
            name, kind = (
                f"is_{field.name}" if field.name in _KEYWORDS else field.name,
                self.type_of(field.type),
            )
            initial, test = _default_of(field, kind, f"self.{name}")
            members.append(f"{kind} {name}{{{initial}}};")
            visits.append(f'visit("{field.encode_name}", self.{name}, {test});')
        parameters = "Self& self, Visit visit" if visits else "Self&, Visit"
        self.structs[cls] = "\n".join(
            [
                f"struct {cls.__name__}{' : Request' * is_request} {{",
                *(f"  {member}" for member in members),
                "  template <typename Self, typename Visit>",
                f"  static void each_field({parameters}) {{",
                *(f"    {visit}" for visit in visits),
                "  }\n};",
            ]
        )


def _default_of(field: inspect.Field, kind: str, member: str) -> tuple[str, str]:
    """Its initial value, and the test for whether it still has that."""
    if field.required:
        return "", "false"
    if field.default is None and kind != "Encoded":
        return "", f"!{member}"
    if field.default is msgspec.NODEFAULT or not isinstance(field.default, int | float | str):
        return "", f"{member}.bytes.empty()" if kind == "Encoded" else f"{member}.empty()"
    return json.dumps(field.default), f"{member} == {json.dumps(field.default)}"


def generate() -> str:
    writer = _Writer()
    roots = [m.Request, m.Reply, m.AttachGrant, Layout, Details]
    for root in [*roots, *(operation.request for operation in OPERATIONS)]:
        writer.type_of(inspect.type_info(root))
    includes = ["<cstdint>", "<optional>", "<string>", "<vector>"]
    body = "\n\n".join([_PREAMBLE, *writer.structs.values()])
    return header("bridge/wire", includes, "bridge::wire", [body])
