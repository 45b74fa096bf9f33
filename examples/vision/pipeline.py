"""Three processes decode images, classify them and report: `python pipeline.py IMAGE...`.

Needs torch, pillow, safetensors and huggingface-hub, which fetches 47 MB of weights once.
"""

import multiprocessing
import sys
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from resnet import classify, load_weights

import bridge

MEAN, STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], "float32")


def read(path: str) -> Any:
    pixels = np.asarray(ImageOps.fit(Image.open(path).convert("RGB"), (224, 224)), "float32")
    return torch.from_numpy((pixels / 255 - MEAN) / STD).permute(2, 0, 1)[None].contiguous()


def decode(endpoint: str, paths: list[str]) -> None:
    images = bridge.connect(endpoint).channel("images")
    try:
        for path in paths:
            images.send({"path": path, "pixels": read(path)}, timeout_s=None)
    finally:
        images.finish()


def infer(endpoint: str) -> None:
    client = bridge.connect(endpoint)
    weights, results = client.get("weights"), client.channel("results")
    try:
        for image in client.channel("images"):
            results.send((image["path"], classify(weights, image["pixels"])), timeout_s=None)
    finally:
        results.finish()


if __name__ == "__main__":
    with bridge.serve() as worker, bridge.connect(worker.endpoint) as client:
        client.put(weights := load_weights(), name="weights")
        spawn = multiprocessing.get_context("spawn")
        spawn.Process(target=decode, args=(worker.endpoint, sys.argv[1:]), daemon=True).start()
        spawn.Process(target=infer, args=(worker.endpoint,), daemon=True).start()
        for path, logits in client.channel("results"):
            # Sums are rounded differently for weights that are aligned differently.
            agrees = torch.allclose(logits, classify(weights, read(path)), rtol=1e-4, atol=1e-4)
            print(f"{path}: ImageNet class {int(logits.argmax())}; as in one process: {agrees}")
