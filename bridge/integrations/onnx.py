"""ONNX Runtime sessions whose weights all processes share."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bridge.client.client import Client
from bridge.common.extras import needs
from bridge.errors import BadRequest, MissingFramework
from bridge.memoizing.decorator import memoize
from bridge.memoizing.files import regular_file
from bridge.tensors.sources import Array

with needs("onnx", "bridge.integrations.onnx"):
    import onnxruntime

__all__ = ["inference_session"]

_LEAST_VERSION = (1, 31)  # earlier ones copy the buffer that they are given
_PROVIDERS = ["CPUExecutionProvider"]
_WEIGHTS_FILE = "weights"
_ONLY_ERRORS = 3
_NO_PREPACKING = {"session.disable_prepacking": "1"}  # which would copy each matrix


def inference_session(
    path: str | os.PathLike[str],
    *,
    providers: Sequence[str] | None = None,
    config: Mapping[str, str] | None = None,
    client: Client | None = None,
    **options: Any,
) -> Any:
    """An `onnxruntime.InferenceSession` on the CPU, whose weights are in shared memory.

    One process optimises the model, and all others share the result. As for a memoized function,
    that is done again once any of the model's files has changed.

    Args:
        path: An `.onnx` file. It may have its weights in other files beside it.
        providers: Only the CPU's, since any other copies the weights.
        config: Entries for `SessionOptions.add_session_config_entry`.
        client: The client to use. By default it connects as `bridge.connect()` does.
        **options: Attributes of `SessionOptions`, such as `intra_op_num_threads`.

    Raises:
        BadRequest: An option or a provider is unfit. A bad model gives ONNX's own error.
    """
    _check_version()
    if providers is not None and list(providers) != _PROVIDERS:
        raise BadRequest(f"providers: only {_PROVIDERS} can share weights, got {providers!r}")
    config = {**(config or {}), **_NO_PREPACKING}
    own = _options({**config, "session.use_external_initializer_file_buffers_directly": "1"})
    for name, value in options.items():
        if not isinstance(getattr(type(own), name, None), property):
            raise BadRequest(f"{name}: expected an attribute of onnxruntime.SessionOptions")
        setattr(own, name, value)

    optimise = memoize(version=onnxruntime.__version__, client=client)(optimised_model)
    graph, weights = optimise(regular_file(path), int(own.graph_optimization_level), config)

    # Optimising again would make new weights, in each process.
    own.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if weights.size:
        own.add_external_initializers_from_files_in_memory(
            [_WEIGHTS_FILE], [weights], [weights.size]
        )
    session = onnxruntime.InferenceSession(graph.tobytes(), own, providers=_PROVIDERS)
    session._bridge_weights = weights
    return session


def optimised_model(path: Path, level: int, config: dict[str, str]) -> tuple[Array, Array]:
    """The bytes of its graph, and those of all but its smallest weights."""
    from bridge.integrations import _onnx_graphs

    for file in _onnx_graphs.files_of_weights(path):
        file.open("rb").close()  # so that the build depends on it: native reads are not seen
    options = _options(
        {
            **config,
            "session.optimized_model_external_initializers_file_name": _WEIGHTS_FILE,
            "session.optimized_model_external_initializers_min_size_in_bytes": "1024",
        }
    )
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel(level)
    options.intra_op_num_threads = 1
    options.log_severity_level = _ONLY_ERRORS  # it warns that the result suits only this machine
    with tempfile.TemporaryDirectory(prefix="bridge-onnx-") as folder:
        graph = Path(folder, "graph.onnx")
        weights = Path(folder, _WEIGHTS_FILE)
        options.optimized_model_filepath = str(graph)
        onnxruntime.InferenceSession(path, options, providers=_PROVIDERS)
        weights.touch()  # if the model has none
        encoded = _onnx_graphs.with_weights_outermost(graph)
        return np.frombuffer(encoded, np.uint8), np.fromfile(weights, np.uint8)


def _options(config: Mapping[str, str]) -> Any:
    options = onnxruntime.SessionOptions()
    for key, value in config.items():
        options.add_session_config_entry(key, value)
    return options


def _check_version() -> None:
    version = onnxruntime.__version__
    if tuple(map(int, version.split(".")[:2])) < _LEAST_VERSION:
        least = ".".join(map(str, _LEAST_VERSION))
        raise MissingFramework(f"sharing weights needs ONNX Runtime {least}, and this is {version}")
