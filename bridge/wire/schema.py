"""Prints `protocol/schema.json`: `python -m bridge.wire.schema`."""

import json
from typing import Any

import msgspec

from bridge.formats.tree_index import Index
from bridge.telemetry.events import Event, Position
from bridge.wire import messages as m

_RESULTS = {
    m.Welcome: "hello",
    m.Stats: "stats",
    m.Activity: "activity",
    m.Closed: "close",
    m.Listing: "list",
    m.Lent: "loan reserve download",
    m.Segment: "segment",
    m.Written: "export write",
    m.Opened: "import receive",
    m.Found: "lookup",
    m.Port: "open join",
    m.Sent: "send",
    m.ChannelListing: "channels",
}
_Reply = msgspec.defstruct(
    "Reply", [("id", int), ("ok", bool), ("result", Any, None), ("error", m.Failure | None, None)]
)


def generate() -> str:
    answers = {op: result for result, ops in _RESULTS.items() for op in ops.split()}
    results = [answers.get(op, m.Done) for op in m.OPERATIONS]
    others = [_Reply, m.Seat, Event, Position, Index]
    (request, *references), definitions = msgspec.json.schema_components(
        [m.AnyRequest, *results, *others]
    )
    for definition in definitions.values():  # docstrings speak of our code, not of the protocol
        definition.pop("description", None)
        del definition["title"]
    head = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"A request of the Bridge protocol, version {m.VERSION}",
        "description": "`results` has the type of each operation's result. Where JSON would have "
        "base64 or a number as a key, MessagePack has bytes or an integer.",
        "anyOf": request["anyOf"],
        "results": dict(zip(m.OPERATIONS, references, strict=False)),
    }
    # One line for each definition
    lines = ",\n".join(f"    {json.dumps(k)}: {json.dumps(v)}" for k, v in definitions.items())
    top = "".join(f"  {json.dumps(key)}: {json.dumps(value)},\n" for key, value in head.items())
    return f'{{\n{top}  "$defs": {{\n{lines}\n  }}\n}}\n'.replace(r"\\Z", "$")


if __name__ == "__main__":
    print(generate(), end="")
