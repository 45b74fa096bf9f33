"""Reads and changes an ONNX model's graph. Only the process that optimises a model imports this."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from bridge.common.extras import needs

with needs("onnx", "optimising an ONNX model"):
    import onnx


def _graphs_in(graph: Any) -> Iterator[Any]:
    """The graph itself, and then its branches and the bodies of its loops, at any depth."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from _graphs_in(inner)


def _load(path: Path) -> Any:
    return onnx.load(path, format="protobuf", load_external_data=False)


def files_of_weights(path: Path) -> set[Path]:
    """The other files in which the model has tensors."""
    tensors = []
    for graph in _graphs_in(_load(path).graph):
        tensors += graph.initializer
        tensors += [attribute.t for node in graph.node for attribute in node.attribute]
    entries = (entry for tensor in tensors for entry in tensor.external_data)
    return {path.parent / entry.value for entry in entries if entry.key == "location"}


def with_weights_outermost(path: Path) -> bytes:
    """ONNX Runtime takes from memory only the main graph's weights, which inner graphs may use."""
    model = _load(path)
    main, *inner_graphs = _graphs_in(model.graph)
    numbers = count()
    for graph in inner_graphs:
        for position in reversed(range(len(graph.initializer))):
            if graph.initializer[position].external_data:
                weight = main.initializer.add()
                weight.CopyFrom(graph.initializer.pop(position))
                own_name = weight.name  # which another branch may have too
                weight.name = f"{own_name}/shared/{next(numbers)}"
                _redirect(graph, own_name, weight.name)
    encoded: bytes = model.SerializeToString()
    return encoded


def _redirect(graph: Any, old: str, new: str) -> None:
    for inner in _graphs_in(graph):
        for node in inner.node:
            node.input[:] = [new if name == old else name for name in node.input]
    if any(output.name == old for output in graph.output):
        graph.node.append(onnx.helper.make_node("Identity", [new], [old]))
