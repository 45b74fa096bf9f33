"""A training job under `torchrun`, whose dataset is a COCO index and an array of images."""
