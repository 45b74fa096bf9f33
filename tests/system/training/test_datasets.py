"""`share_dataset` on other libraries' classes, which are used as they come."""

import json

import numpy as np
import pytest
import torch
from monai import data as monai_data
from monai import transforms
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch.utils import data

import bridge
from bridge.integrations.torch import DataLoader
from tests.unit.datasets.support import as_it_is, dataset_bytes, is_shared

IMAGES = 4000


@pytest.fixture(scope="module")
def instances(tmp_path_factory):
    def annotation(n):
        x, y = n % 9, n % 7
        own = {"id": n + 1, "image_id": n // 3 + 2, "category_id": n % 4, "iscrowd": 0, "area": 50}
        return own | {"bbox": [x, y, 10, 10], "segmentation": [[x, y, x + 10, y, x, y + 10.0]]}

    content = {
        "info": {},
        "images": [{"id": n, "width": 24, "height": 20, "file": f"{n}"} for n in range(IMAGES)],
        "annotations": list(map(annotation, range(3 * (IMAGES - 2)))),
        "categories": [{"id": n, "name": f"kind {n}"} for n in range(4)],
    }
    path = tmp_path_factory.mktemp("coco") / "instances.json"
    path.write_text(json.dumps(content))
    return str(path)


class Detection(data.Dataset):
    def __init__(self, path):
        self.coco = COCO(path)
        self.ids = sorted(self.coco.imgs)

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        image = self.coco.loadImgs(self.ids[index])[0]
        found = self.coco.loadAnns(self.coco.getAnnIds(image["id"]))
        return image, found, [int(self.coco.annToMask(own).sum()) for own in found]


def test_coco_gives_the_same_samples(share, worker, instances, start_method):
    dataset, plain = share(Detection(instances)), Detection(instances)
    coco = dataset.coco
    assert isinstance(coco.dataset["annotations"], bridge.Records)
    assert all(isinstance(own, bridge.RecordMap) for own in (coco.anns, coco.imgs, coco.imgToAnns))
    assert coco.anns[1] is coco.imgToAnns[2][0] is coco.dataset["annotations"][0]
    assert coco.getImgIds(catIds=[1, 2]) == plain.coco.getImgIds(catIds=[1, 2])
    assert coco.getAnnIds(catIds=[3]) == plain.coco.getAnnIds(catIds=[3])
    options = {"num_workers": 1, "multiprocessing_context": start_method, "collate_fn": as_it_is}
    (samples,) = DataLoader(dataset, IMAGES, endpoint=worker.endpoint, **options)
    assert samples == [plain[n] for n in range(IMAGES)]


def test_cocos_evaluation_which_writes_to_the_annotations_scores_the_same(share, instances):
    def scores(coco):
        found = [{**coco.anns[n], "score": n / 999, "bbox": [2, 2, 10, 10]} for n in range(1, 300)]
        evaluation = COCOeval(coco, coco.loadRes(found), "bbox")
        evaluation.params.imgIds = list(range(100))
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
        return evaluation.stats.tolist(), coco.imgToAnns[5]

    ours = scores(share(COCO(instances)))
    assert ours == scores(COCO(instances))
    assert 0 < ours[0][1] < 1 and "ignore" in ours[1][0]


def scans(kind, count, **options):
    rng = np.random.default_rng(0)
    items = [{"image": rng.random((1, 24, 24, 24), "float32"), "label": n} for n in range(count)]
    steps = [transforms.ScaleIntensityd("image"), transforms.RandFlipd("image", 0.5)]
    steps += [transforms.RandGaussianNoised("image", 0.5)]
    return kind(items, transforms.Compose(steps).set_random_state(0), **options)


@pytest.mark.parametrize(
    ("kind", "count", "options"),
    [
        (monai_data.Dataset, 40, {}),
        (monai_data.CacheDataset, 40, {"progress": False}),
        (monai_data.CacheDataset, 40, {"progress": False, "copy_cache": False, "cache_rate": 0.9}),
    ],
)
def test_monai_gives_the_same_batches(share, attached, start_method, kind, count, options):
    def epochs(dataset, context):
        torch.manual_seed(0)
        loader = monai_data.DataLoader(
            dataset, 1, batch_size=8, shuffle=True, multiprocessing_context=context
        )
        return [*loader, *loader]

    dataset = share(scans(kind, count, **options))
    assert is_shared(dataset.data[0]["image"])
    if kind is monai_data.CacheDataset:
        cached = dataset._cache[0]["image"]
        assert type(cached) is monai_data.MetaTensor and is_shared(cached)
    once_bytes = dataset_bytes(attached)
    share(scans(kind, count, **options))
    assert dataset_bytes(attached) == once_bytes

    expected = epochs(scans(kind, count, **options), "fork")
    for ours, theirs in zip(epochs(dataset, start_method), expected, strict=True):
        assert torch.equal(ours["image"], theirs["image"])
        assert torch.equal(ours["image"].affine, theirs["image"].affine)
        assert torch.equal(ours["label"], theirs["label"])


def test_a_few_large_scans_are_shared_where_they_are(share, worker):
    items = [{"image": np.full((1, 32, 32, 32), n, "float32")} for n in range(4)]
    dataset = share(monai_data.CacheDataset(items, transforms.EnsureTyped("image"), progress=False))
    assert type(dataset._cache) is list and is_shared(dataset._cache[3]["image"])
    options = {"num_workers": 1, "multiprocessing_context": "forkserver"}
    collate = monai_data.list_data_collate
    (batch,) = DataLoader(dataset, 4, collate_fn=collate, endpoint=worker.endpoint, **options)
    assert batch["image"].as_tensor().mean((1, 2, 3, 4)).tolist() == [0, 1, 2, 3]
