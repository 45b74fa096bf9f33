from typing import Annotated

import typer

from bridge.cli.options import ConfigOption, EndpointOption, given
from bridge.common import config
from bridge.common.display import printable
from bridge.common.endpoint import Endpoint
from bridge.common.sizes import short_size
from bridge.supervisor import systemd
from bridge.supervisor.watch import run
from bridge.worker.recovery.inherited import InheritedState


def _value(metavar: str, text: str) -> object:
    return typer.Option(metavar=metavar, help=text)


def serve(
    context: typer.Context,
    endpoint: EndpointOption = None,
    config_file: ConfigOption = None,
    capacity: Annotated[
        str | None, _value("SIZE", "The arena's size, such as 2GiB. Default: half the memory.")
    ] = None,
    reserve: Annotated[
        str | None, _value("SIZE", "How much of the arena always stays in memory. Default: 0.")
    ] = None,
    data_dir: Annotated[
        str | None, _value("FOLDER", "Where to spill handles and keep persisted values.")
    ] = None,
    disk_capacity: Annotated[
        str | None, _value("SIZE", "The most to keep there. Default: 90% of the free space.")
    ] = None,
    device_capacity: Annotated[
        str | None, _value("SIZE", "The most memory to take on each GPU. Default: half of it.")
    ] = None,
    max_bytes: Annotated[
        str | None, _value("SIZE", "The largest handle. Default: the capacity.")
    ] = None,
    max_frame_bytes: Annotated[
        str | None, _value("SIZE", "The largest ZeroMQ frame. Default: 64MiB.")
    ] = None,
    orphan_ttl_s: Annotated[
        str | None, _value("SECONDS", "How long a handle outlives its producer. Default: 300.")
    ] = None,
    unused_ttl_s: Annotated[
        str | None,
        _value("SECONDS", "How long an unused built value or cache entry stays. Default: 3600."),
    ] = None,
    lease_s: Annotated[
        str | None, _value("SECONDS", "How long an unattached client may be silent. Default: 15.")
    ] = None,
    idle_exit_s: Annotated[
        str | None, _value("SECONDS", "Exit after this long with no client and no handle.")
    ] = None,
    max_restarts: Annotated[
        str | None, _value("COUNT", "Give up after this many crashes in a row. Default: 60.")
    ] = None,
    hang_timeout_s: Annotated[
        str | None, _value("SECONDS", "Restart a worker that hangs this long. Default: 60.")
    ] = None,
    listen: Annotated[
        str | None, _value("tcp://HOST:PORT", "Also serve remote clients, with events on PORT + 1.")
    ] = None,
    secret_key: Annotated[
        str | None, _value("FILE", "This worker's, from `bridge keygen`.")
    ] = None,
    authorized_keys: Annotated[
        str | None, _value("PATH", "The clients' public keys: a file, or a directory of *.key.")
    ] = None,
    insecure: Annotated[
        bool | None, typer.Option(help="Let anyone in over TCP, with no keys.")
    ] = None,
    enabled: Annotated[bool | None, typer.Option(help="Zero-copy, overall.")] = None,
    dlpack: Annotated[bool | None, typer.Option(help="Zero-copy for tensors.")] = None,
    arrow: Annotated[bool | None, typer.Option(help="Zero-copy for Arrow data.")] = None,
    allow_fallback: Annotated[bool | None, typer.Option(help="The inline route.")] = None,
    strict: Annotated[bool | None, typer.Option(help="Refuse every copy, staging too.")] = None,
    marks: Annotated[bool | None, typer.Option(help="Marks on each transfer's stream.")] = None,
) -> None:
    """Run a worker in the foreground, until Ctrl-C, SIGTERM or `bridge stop`."""
    settings = config.load("worker", given(context))
    found = Endpoint.resolve(settings.endpoint)

    def announce(inherited: InheritedState) -> None:
        urls, capacity = (
            printable(" and ".join(inherited.requests)),
            short_size(inherited.capacity_bytes),
        )
        print(f"Serving at {urls} with a capacity of {capacity}", flush=True)
        systemd.notify(f"READY=1\nSTATUS=Serving at {urls}")

    run(found, settings, announce)
