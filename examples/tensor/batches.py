"""A loader fills batches in the arena, and a second process reads them without a copy."""

import multiprocessing

import bridge


def total(endpoint: str, ref: bridge.Ref) -> float:
    with bridge.connect(endpoint) as client:
        return float(client.from_dlpack(ref, take=True).numpy().sum())


if __name__ == "__main__":
    with (
        bridge.serve(capacity="256MiB") as worker,
        bridge.connect(worker.endpoint) as client,
        multiprocessing.get_context("spawn").Pool(1) as pool,
    ):
        for step in range(3):
            batch = client.empty((16, 3, 128, 128), "float32")
            batch[:] = step
            ref = client.to_dlpack(batch, metadata={"step": step})
            print(step, ref.route, pool.apply(total, (worker.endpoint, ref)))
