"""What is in `version_1_objects`, which every release must open. Never write that folder again."""

import uuid
from dataclasses import dataclass

import numpy as np
import polars as pl
import scipy.sparse
import torch
from torch import nn

from tests.support import values as v


@dataclass
class Shard:
    path: str

    def __getstate__(self):
        return {"path": self.path}


class Folding(nn.Module):
    """It folds its adapter into its weight for evaluation."""

    def __init__(self):
        super().__init__()
        self.linear, self.head = nn.Linear(4, 4), nn.Linear(4, 4)
        self.head.weight = self.linear.weight
        self.delta, self.drop = nn.Parameter(torch.ones(4, 4)), nn.Dropout()
        self.register_buffer("shift", torch.ones(4), persistent=False)
        self.is_folded = False

    def train(self, mode=True):
        if mode == self.is_folded:
            self.linear.weight.data += -self.delta.data if mode else self.delta.data
            self.is_folded = not mode
        return super().train(mode)

    def forward(self, x):
        adapted = 0 if self.is_folded else x @ self.delta.T
        return self.head(self.drop(self.linear(x) + adapted + self.shift))


def make_model():
    model = Folding()
    for parameter in model.parameters():
        nn.init.constant_(parameter, 0.5)
    return model.eval()


VALUES = {
    "classes": [Shard("a"), v.Pair(1, 2), v.Batch(a=1), v.Tagged([1], "t"), v.Colour.RED],
    "libraries": [uuid.UUID(int=1), scipy.sparse.eye_array(2).tocsr(), pl.DataFrame({"": [2, 1]})],
}
PICKLED = v.Plain(large=np.arange(200.0), small=np.ones(2), tensor=torch.arange(300.0))
