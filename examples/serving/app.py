"""A web service whose processes share one model, and move to each new version as it appears.

Run it with `gunicorn --workers 4 --chdir examples/serving app`. `swap.py` shows it under traffic.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

import bridge
from bridge.integrations.torch import load_module, put_module


def make_model(version: int) -> Any:
    """Its answer is the square of its version, unless its layers are of different versions."""
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False) for _ in range(2)))
    for weight in model.parameters():
        torch.nn.init.constant_(weight, version / 512)
    return model.eval()


class Server:
    def __init__(self) -> None:
        torch.set_num_threads(1)
        self.client, self.loaded = bridge.connect(wait_s=30), ""
        with self.client.lock("model"):  # so that only the first process builds it
            if "model" not in self.client.names("model"):
                put_module(self.client, make_model(1), "model")
        with torch.device("meta"):
            self.model = make_model(0)

    def predict(self) -> float:
        if (latest := self.client.lookup("model").ref) != self.loaded:
            load_module(self.client, self.model, "model")  # copies nothing, and frees the old one
            self.loaded = latest
        with torch.no_grad():
            return float(self.model(torch.ones(512))[0])


server = cache(Server)  # one for each of gunicorn's processes


def application(_: dict[str, Any], start_response: Callable[..., Any]) -> list[bytes]:
    answer = f"{server().predict():.0f}".encode()
    start_response("200 OK", [("Content-Type", "text/plain")])
    return [answer]
