"""`protocol/schema.json`."""

import json
from typing import Any

import msgspec

from bridge.codecs.tree_index import Index
from bridge.telemetry.events import Event, Position
from bridge.wire import dtypes
from bridge.wire import messages as m
from bridge.wire.limits import VERSION
from bridge.wire.operations import OPERATIONS, AnyRequest

_Reply = msgspec.defstruct(
    "Reply", [("id", int), ("ok", bool), ("result", Any, None), ("error", m.Failure | None, None)]
)
_Seat = msgspec.defstruct("Seat", [], bases=(m.AttachGrant,))  # as version 1 named it


def generate() -> str:
    results = [operation.result for operation in OPERATIONS]
    (request, *references), definitions = msgspec.json.schema_components(
        [AnyRequest, *results, _Reply, _Seat, Event, Position, Index]
    )
    for definition in definitions.values():  # docstrings speak of our code, not of the protocol
        definition.pop("description", None)
        del definition["title"]
    head = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"A request of the Bridge protocol, version {VERSION}",
        "description": "`results` has the type of each operation's result, and `rules` its rules. "
        "`dtypes` has the size of each element type that has a name of its own. Where JSON would "
        "have base64 or a number as a key, MessagePack has bytes or an integer.",
        "anyOf": request["anyOf"],
        "results": {op.name: found for op, found in zip(OPERATIONS, references, strict=False)},
        "rules": {op.name: [str(rule.name).lower() for rule in op.rules] for op in OPERATIONS},
        "dtypes": dtypes.NAMED,
    }
    # One line for each definition
    lines = ",\n".join(f"    {json.dumps(k)}: {json.dumps(v)}" for k, v in definitions.items())
    top = "".join(f"  {json.dumps(key)}: {json.dumps(value)},\n" for key, value in head.items())
    return f'{{\n{top}  "$defs": {{\n{lines}\n  }}\n}}\n'.replace(r"\\Z", "$")
