"""Lists the public surface, one fact a line. `python -m tests.system.surface` prints it."""

import inspect
import json
import re
from importlib import import_module

import msgspec
import typer

import bridge
from bridge import cli
from bridge.common.config import Settings
from tests.support.common import ROOT

MODULES = (
    "bridge",
    "bridge.aio",
    "bridge.errors",
    "bridge.integrations.dask",
    "bridge.integrations.joblib",
    "bridge.integrations.multiprocessing",
    "bridge.integrations.onnx",
    "bridge.integrations.torch",
    "bridge.recorder",
    "bridge.ref",
    "bridge.telemetry",
)
HEADER = ROOT / "native/bindings/c/include/bridge.h"


def _parameters(path, function):
    """A keyword has no position, so that a new one may go anywhere."""
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else position
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{path}({place}: {parameter.name}{default})"


def _members(path, cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("bridge")]
    if issubclass(cls, BaseException):
        yield from (f"{path} is a {base.__name__}" for base in cls.__mro__[1:-2])
    for name in sorted({name for base in own for name in vars(base)}):
        member = getattr(cls, name)
        is_protocol = re.fullmatch(r"__(a?(enter|exit|iter)|await|array|dlpack\w*)__", name)
        if is_protocol or not name.startswith("_"):
            yield f"{path}.{name}" + (f" = {member}" if name == "code" else "")
            if inspect.isroutine(member):
                yield from _parameters(f"{path}.{name}", member)


def python():
    for module in map(import_module, MODULES):
        classes = [
            name
            for name, value in vars(module).items()
            if inspect.isclass(value) and value.__module__ == module.__name__
        ]
        for name in getattr(module, "__all__", classes):
            yield (path := f"{module.__name__}.{name}")
            if inspect.isclass(value := getattr(module, name)):
                yield from _members(path, value)
            elif callable(value):
                yield from _parameters(path, value)
    yield f"a pickle of a ref names {bridge.Ref.__module__}, with {bridge.Ref.__struct_fields__}"


def settings():
    for field in msgspec.structs.fields(Settings):
        yield f"setting {field.name}={field.default!r}"


def commands():
    for name, command in typer.main.get_command(cli.app).commands.items():
        yield f"command {name}"
        yield from (f"command {name} {flag}" for option in command.params for flag in option.opts)


def wire():
    schema = json.loads((ROOT / "protocol/schema.json").read_text())
    yield from (f"wire {op} gives {result['$ref']}" for op, result in schema["results"].items())
    for name, definition in schema["$defs"].items():
        if "properties" not in definition:
            yield f"wire {name}: {json.dumps(definition)}"
        for field, kind in definition.get("properties", {}).items():
            need = " (required)" if field in definition["required"] else ""
            yield f"wire {name}.{field}{need}: {json.dumps(kind)}"


def c_header():
    text = re.sub(r"/\*.*?\*/", "", HEADER.read_text(), flags=re.DOTALL)
    text = re.sub(r'(?m)^(#.*|extern "C" \{|\}$)', "", text)
    for declaration in re.findall(r"(?:[^;{]|\{(?:[^{}]|\{[^{}]*\})*\})+;", text):
        words = " ".join(declaration.split())
        if enum := re.fullmatch(r"typedef enum \{ (.*) \} (bridge_status);", words):  # may grow
            yield from (f"c {enum[2]} {n}: {name}" for n, name in enumerate(enum[1].split(", ")))
        else:
            yield f"c {words}"


def elixir():
    for path in sorted((ROOT / "clients/elixir/lib").rglob("*.ex")):
        if "@moduledoc false" not in (text := path.read_text()):
            module = re.search(r"defmodule (\S+)", text)[1]
            for line in re.findall(
                r"(?<!@doc false)\n  (def(?:struct)? .*?)(?: do$|,$|, do:|$)", text, re.M
            ):
                yield f"elixir {module} {line}"


def everything():
    parts = (python, settings, commands, wire, c_header, elixir)
    return [line for part in parts for line in part()]


if __name__ == "__main__":
    print(*everything(), sep="\n")
