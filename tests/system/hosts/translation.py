"""A Dask worker's preload, which passes its public port on to a private one, as a router would."""

import asyncio

PUBLIC_PORT, PRIVATE_PORT = 9000, 9001


async def _pump(reader, writer):
    try:
        while data := await reader.read(1 << 20):
            writer.write(data)
            await writer.drain()
    finally:
        writer.close()


async def _pass_on(outer_reader, outer_writer):
    inner_reader, inner_writer = await asyncio.open_connection("127.0.0.1", PRIVATE_PORT)
    pumps = _pump(outer_reader, inner_writer), _pump(inner_reader, outer_writer)
    await asyncio.gather(*pumps, return_exceptions=True)


async def dask_setup(worker):
    worker.router = await asyncio.start_server(_pass_on, port=PUBLIC_PORT)
