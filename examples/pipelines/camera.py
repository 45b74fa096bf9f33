"""A camera feeds inference, which wants only the latest frame, and a logger, which wants all."""

import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import bridge


def infer(endpoint: str) -> str:
    client = bridge.connect(endpoint)
    for frame in client.channel("camera", group="inference", depth=1, overflow="drop_oldest"):
        time.sleep(0.02)
        latest = frame[0, 0, 0]
    return f"inference ended on frame {latest}"


def log(endpoint: str) -> str:
    frames = bridge.connect(endpoint).channel("camera", group="logger")
    return f"the logger saw {sum(1 for _ in frames)} frames"


if __name__ == "__main__":
    with bridge.serve() as worker, ProcessPoolExecutor(2) as pool:
        reports = [pool.submit(task, worker.endpoint) for task in (infer, log)]
        camera = bridge.connect(worker.endpoint).channel("camera")
        camera.wait_for_groups(2)
        for number in range(1, 101):
            camera.send(np.full((480, 640, 3), number, "uint8"))
        camera.finish()
        print(*(report.result() for report in reports), sep="; ")
