"""Fill batches in GPU memory that a second process then reads in place. Needs a GPU and CuPy."""

import multiprocessing
from multiprocessing.connection import Connection

import cupy
import numpy as np

import bridge


def consume(endpoint: str, pipe: Connection) -> None:
    with bridge.connect(endpoint) as client:
        while ref := pipe.recv():
            batch = client.from_dlpack(ref, take=True).cupy()  # waits until it has been written
            print(ref.metadata["step"], ref.route, batch[0, :3].get(), flush=True)


if __name__ == "__main__":
    spawn = multiprocessing.get_context("spawn")  # a forked child cannot use its parent's GPU
    with bridge.serve() as worker, bridge.connect(worker.endpoint) as client:
        pipe, far_end = spawn.Pipe()
        consumer = spawn.Process(target=consume, args=(worker.endpoint, far_end))
        consumer.start()
        # An asynchronous copy's source must outlive it.
        sources = [np.full((64, 1024), step, "float32") for step in range(3)]
        with cupy.cuda.Stream(non_blocking=True):
            for step, source in enumerate(sources):
                batch = client.empty(source.shape, "float32", device="cuda:0")
                batch.set(source)  # or any kernel, with out=batch
                pipe.send(client.to_dlpack(batch, metadata={"step": step}))  # does not wait
        pipe.send(None)
        consumer.join()
