"""A training job whose decoded images are shared with every other job on this machine.

Run `python examples/caching/train.py FOLDER` on a folder of JPEG files, twice or side by side.
"""

import sys
from multiprocessing import Value
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import bridge

decoded = Value("q")  # by this job's loaders


@bridge.memoize(max_bytes="4GiB")
def decode(path: Path) -> Any:
    with decoded.get_lock():
        decoded.value += 1
    with Image.open(path) as image:
        return torch.from_numpy(np.array(image.convert("RGB").resize((224, 224))))


class Images(torch.utils.data.Dataset[Any]):  # type: ignore[misc]
    def __init__(self, folder: Path) -> None:
        self.paths = sorted(folder.resolve().glob("*.jpg"))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        return decode(self.paths[index]) / 255


if __name__ == "__main__":
    images = Images(Path(sys.argv[1]))
    loader = torch.utils.data.DataLoader(
        images, batch_size=8, shuffle=True, num_workers=2, multiprocessing_context="fork"
    )
    colour = torch.zeros(3, requires_grad=True)
    optimizer = torch.optim.SGD([colour], lr=0.5)
    for _ in range(2):
        for batch in loader:
            optimizer.zero_grad()
            (batch - colour).square().mean().backward()
            optimizer.step()
    print(f"Trained on {len(images)} images for 2 epochs, and decoded {decoded.value}")
