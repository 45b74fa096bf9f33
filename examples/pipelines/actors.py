"""A trainer publishes weights under a name, and 16 actors follow them."""

import multiprocessing

import numpy as np

import bridge

ACTORS, STEPS = 16, 20


def actor(endpoint: str) -> None:
    client, ref, step = bridge.connect(endpoint), None, 0
    while step < STEPS:
        ref = client.lookup("weights", newer_than=ref)  # sleeps, and may skip versions
        weights = client.get("weights")  # by name, so a replacement cannot make it fail
        step = weights["step"]
    client.channel("scores").send(float(weights["w"].mean()))


if __name__ == "__main__":
    with bridge.serve() as worker, bridge.connect(worker.endpoint) as trainer:
        for _ in range(ACTORS):
            multiprocessing.Process(target=actor, args=(worker.endpoint,)).start()
        for step in range(1, STEPS + 1):
            trainer.put({"step": step, "w": np.full((256, 256), step / 2)}, name="weights")
        scores = trainer.channel("scores")
        print(ACTORS, "actors ended with", {scores.receive() for _ in range(ACTORS)})
