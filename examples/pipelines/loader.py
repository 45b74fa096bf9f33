"""A loader feeds a model through a channel, which holds it back when the model is slow."""

import multiprocessing

import numpy as np

import bridge


def load(endpoint: str) -> None:
    batches = bridge.connect(endpoint).channel("batches", depth=4)
    for step in range(10):
        batches.send({"images": np.full((16, 3, 64, 64), step, "float32"), "step": step})
    batches.finish()


if __name__ == "__main__":
    with bridge.serve() as worker, bridge.connect(worker.endpoint) as client:
        multiprocessing.Process(target=load, args=(worker.endpoint,)).start()
        means = []
        for batch in client.channel("batches"):
            batch["images"] *= 2  # in place: nobody else holds it
            means.append(int(batch["images"].mean()))
        print(means)
