"""What sharing an ONNX model's weights saves, and what doing without prepacking costs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import bridge
from benchmarks.service.private import gain_mib
from benchmarks.service.turns import in_turns
from benchmarks.tables import markdown
from bridge.integrations.onnx import inference_session

_MODELS = {"float32": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}
_SHAPES = ((1, 16), (1, 128), (8, 128))


def _loader(path: str, endpoint: str | None) -> Callable[[], Any]:
    """An ordinary session's, if there is no endpoint."""
    if endpoint:
        client = bridge.connect(endpoint)
        return partial(inference_session, path, client=client, intra_op_num_threads=1)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return partial(onnxruntime.InferenceSession, path, options)


def _slowdown(sessions: dict[str, Any], shape: tuple[int, int], turns: int) -> str:
    ids = np.random.default_rng(0).integers(1000, 20_000, shape)
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    runs = {label: partial(session.run, None, inputs) for label, session in sessions.items()}
    times = in_turns(runs, turns)
    return f"{times.ratio('shared', 'ordinary'):.2f}"


def table(scale: float) -> str:
    rows = []
    with bridge.serve() as worker:
        endpoints = {"ordinary": None, "shared": worker.endpoint}
        for precision, file in _MODELS.items():
            path = hf_hub_download("Xenova/all-MiniLM-L6-v2", file)
            sessions = {label: _loader(path, own)() for label, own in endpoints.items()}
            private = [gain_mib(_loader, path, endpoint) for endpoint in endpoints.values()]
            times = [_slowdown(sessions, shape, max(int(31 * scale), 3)) for shape in _SHAPES]
            rows.append([precision, *private, *times])
    shapes = [f"Time for {texts} by {tokens} tokens" for texts, tokens in _SHAPES]
    return markdown(["Weights", "Private, ordinary", "Private, shared", *shapes], rows)
