"""The model that `call_model.exs` and `serving.exs` call. Start it first, or while they wait."""

import numpy as np

import bridge

weights = np.array([[1, 0], [0, 1], [1, 1]], "float32")
for request in bridge.connect().channel("model").requests():
    scores = request.value["x"] @ weights
    request.reply({"scores": scores, "best": scores.argmax(axis=1).tolist()})
