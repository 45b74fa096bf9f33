"""A FastAPI front end, and a model in another process that answers its requests in batches."""

import asyncio
import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress

import numpy as np
import uvicorn
from fastapi import FastAPI, HTTPException

import bridge

WEIGHTS = np.arange(12, dtype="float32").reshape(3, 4)


def run_model(endpoint: str) -> None:
    channel = bridge.connect(endpoint).channel("model")
    with suppress(bridge.ChannelClosed):
        while batch := channel.receive_requests(32, timeout_s=None):
            scores = np.stack([request.value for request in batch]) @ WEIGHTS
            time.sleep(0.05)  # as a larger model would take, whatever the size of the batch
            for request, row in zip(batch, scores, strict=True):
                request.reply({"scores": row, "batch": len(batch)})


def make_app(endpoint: str) -> FastAPI:
    client = bridge.aio.connect(endpoint)
    model = client.channel("model", depth=256)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with client, model:
            yield
            await model.finish()

    app = FastAPI(lifespan=lifespan)

    @app.post("/predict")
    async def predict(features: tuple[float, float, float]) -> dict[str, object]:
        try:
            reply = await model.request(np.array(features, "float32"))
        except (bridge.RequestFailed, TimeoutError) as error:
            raise HTTPException(503, str(error)) from None
        return {"scores": reply["scores"].tolist(), "batch": reply["batch"]}

    return app


def ask(port: int, number: int) -> int:
    """Gives the size of the batch that it was in."""
    body, headers = json.dumps([number, 0, 0]).encode(), {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}/predict", body, headers)
    answer = json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))
    assert answer["scores"] == (number * WEIGHTS[0]).tolist()
    return int(answer["batch"])


async def main(endpoint: str) -> None:
    server = uvicorn.Server(uvicorn.Config(make_app(endpoint), log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(64) as users:
        serving = asyncio.create_task(server.serve([listener]))
        calls = [users.submit(ask, listener.getsockname()[1], number) for number in range(256)]
        sizes = await asyncio.gather(*map(asyncio.wrap_future, calls))
        server.should_exit = True
        await serving
    print(f"{len(sizes)} right answers, in {sum(1 / size for size in sizes):.0f} batches")


if __name__ == "__main__" and sys.argv[1:]:
    run_model(sys.argv[1])
elif __name__ == "__main__":
    with bridge.serve() as worker, subprocess.Popen([sys.executable, __file__, worker.endpoint]):
        asyncio.run(main(worker.endpoint))
