"""A dataset that knows nothing of Bridge, and the files that it loads."""

import io
import json
import random
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from pycocotools.coco import COCO

SHAPE = (3, 52, 55)  # so that the images of a million annotations take 1 GiB
CATEGORIES = 80
_PER_IMAGE = 8


def write(folder: Path, annotations: int) -> None:
    choices = random.Random(0)
    images = annotations // _PER_IMAGE

    def annotation(number: int) -> dict[str, Any]:
        box = [round(choices.uniform(0, 26), 2) for _ in range(4)]
        return {
            "id": number,
            "image_id": choices.randrange(images),
            "category_id": choices.randrange(CATEGORIES),
            "bbox": box,
            "area": box[2] * box[3],
            "iscrowd": 0,
        }

    content = {
        "images": [{"id": number, "file_name": f"{number:012}.jpg"} for number in range(images)],
        "annotations": list(map(annotation, range(annotations))),
        "categories": [{"id": number, "name": f"kind {number}"} for number in range(CATEGORIES)],
    }
    folder.mkdir()
    (folder / "instances.json").write_text(json.dumps(content))
    pixels = np.random.default_rng(0).integers(0, 256, (images, *SHAPE), np.uint8)
    np.save(folder / "pixels.npy", pixels)


class Detection(torch.utils.data.Dataset):  # type: ignore[misc]
    def __init__(self, folder: Path) -> None:
        with redirect_stdout(io.StringIO()):
            self.coco = COCO(str(folder / "instances.json"))
        self.ids = sorted(self.coco.imgs)
        self.pixels = np.load(folder / "pixels.npy")

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        """An image, and how much of it each category covers."""
        covered = np.zeros(CATEGORIES, np.float32)
        for annotation in self.coco.loadAnns(self.coco.getAnnIds(self.ids[index])):
            _, _, width, height = annotation["bbox"]
            covered[annotation["category_id"]] += width * height / (SHAPE[1] * SHAPE[2])
        return torch.from_numpy(self.pixels[index]) / 255, torch.from_numpy(covered)


def loaded_mib(folder: Path) -> float:
    """What it adds to a process that has not loaded one before."""
    process = psutil.Process()
    before_bytes = process.memory_info().rss
    loaded = Detection(folder)
    size_bytes: int = process.memory_info().rss - before_bytes
    del loaded
    return size_bytes / (1 << 20)
