"""Four processes run a model, on one copy of its weights."""

from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

import bridge
from bridge.integrations.torch import load_module, put_module


def make_model() -> Any:
    return torch.nn.Sequential(
        torch.nn.Linear(512, 512), torch.nn.Tanh(), torch.nn.Linear(512, 512)
    )


def predict(endpoint: str, ref: bridge.Ref) -> float:
    with torch.device("meta"):  # allocates nothing
        model = make_model()
    load_module(bridge.connect(endpoint), model, ref)
    return float(model(torch.ones(512)).sum().item())


if __name__ == "__main__":
    torch.set_num_threads(1)
    with bridge.serve() as worker, bridge.connect(worker.endpoint) as client:
        ref = put_module(client, make_model())
        with ProcessPoolExecutor(4) as pool:
            answers = list(pool.map(predict, [worker.endpoint] * 4, [ref] * 4))
        verdict = "agree" if max(answers) - min(answers) < 1e-3 else "differ"
        print(f"{len(answers)} readers {verdict}, on one copy of {ref.bytes >> 20} MiB")
