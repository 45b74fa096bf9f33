import time
from contextlib import suppress
from typing import Annotated

import typer

from bridge.cli.options import ConfigOption, EndpointOption, address_of
from bridge.cli.terminal import say, stop_signals
from bridge.common.endpoint import Address
from bridge.common.extras import needs
from bridge.errors import BadRequest, WorkerUnavailable
from bridge.telemetry.batches import BatchSubscriber
from bridge.wire.transport import Transport

_SLICE_S = 0.25


def metrics(
    context: typer.Context,
    endpoint: EndpointOption = None,
    config_file: ConfigOption = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any.")] = 9464,
) -> None:
    """Serve Prometheus metrics until Ctrl-C. It waits for a worker that is not running."""
    with needs("metrics", "bridge metrics"):
        from prometheus_client import start_http_server

        from bridge.telemetry.metrics import Metrics
    address = address_of(context)
    with stop_signals() as stop, Transport(address, 0) as transport:
        counts, subscriber = Metrics(transport), _subscribe(address)
        try:
            server, _ = start_http_server(port, host, counts.registry)
        except (OSError, UnicodeError) as error:
            raise BadRequest(f"cannot listen on {host} port {port}: {error}") from None
        shown = f"[{host}]" if ":" in host else host
        say(f"Serving metrics at http://{shown}:{server.server_port}/metrics")
        while not stop.is_set():
            if subscriber is None:
                time.sleep(_SLICE_S)
            else:
                with subscriber, suppress(WorkerUnavailable):
                    while not stop.is_set():
                        lost = subscriber.lost
                        for event in subscriber.batch(_SLICE_S):
                            counts.add(event)
                        counts.lost.inc(subscriber.lost - lost)
            subscriber = None if stop.is_set() else _subscribe(address)


def _subscribe(address: Address) -> BatchSubscriber | None:
    with suppress(WorkerUnavailable):
        return BatchSubscriber(address, 0)
    return None
