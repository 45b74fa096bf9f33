"""ResNet-18 with timm's ImageNet weights, in PyTorch alone."""

from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.nn import functional


def load_weights() -> dict[str, Any]:
    return load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))


def classify(weights: dict[str, Any], images: Any) -> Any:
    """The logits of a batch of normalised images."""

    def layer(x: Any, conv: str, norm: str, stride: int) -> Any:
        kernel = weights[f"{conv}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        parts = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(weights[f"{norm}.{part}"] for part in parts))

    x = functional.max_pool2d(layer(images, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        y = layer(x, f"{block}.conv1", f"{block}.bn1", stride).relu()
        if stride == 2:
            x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = torch.relu(x + layer(y, f"{block}.conv2", f"{block}.bn2", 1))
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])
