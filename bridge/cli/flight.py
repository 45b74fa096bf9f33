import time
from pathlib import Path
from typing import Annotated

import typer

import bridge
from bridge.cli.options import ConfigOption, EndpointOption, TimeoutOption, WaitOption, given
from bridge.cli.terminal import say, stop_signals
from bridge.common.config import read_text
from bridge.errors import BadRequest

_SLICE_S = 0.1
_DRAIN_S = 5.0  # for the calls that are under way


def _file(text: str) -> object:
    return typer.Option(metavar="FILE", help=text)


def flight(
    context: typer.Context,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any.")] = 8815,
    tls_cert: Annotated[Path | None, _file("The server's certificate chain, as PEM.")] = None,
    tls_key: Annotated[Path | None, _file("Its private key, as PEM.")] = None,
    token_file: Annotated[Path | None, _file("The token that clients must show.")] = None,
    is_open: Annotated[
        bool, typer.Option("--insecure", help="Serve without TLS, or without a token.")
    ] = False,
    endpoint: EndpointOption = None,
    config_file: ConfigOption = None,
    timeout_s: TimeoutOption = None,
    wait_s: WaitOption = None,
) -> None:
    """Serve the named tables and tensors to Arrow Flight clients, until Ctrl-C."""
    if bool(tls_cert) != bool(tls_key):
        raise BadRequest("--tls-cert and --tls-key go together: give both")
    if not (is_open or (tls_cert and token_file)):
        raise BadRequest(
            "flight needs --tls-cert, --tls-key and --token-file, or else --insecure, which lets "
            "anyone who reaches the port read, replace and remove named values"
        )
    from bridge.integrations._flight import access, server

    tls = _read_tls(tls_cert, tls_key) if tls_cert and tls_key else None
    token = access.read_token(token_file) if token_file else None
    place = f"grpc{'+tls' * bool(tls)}://{f'[{host}]' if ':' in host else host}"
    with stop_signals() as stop, bridge.connect(**given(context)) as client:
        serving = server.Server(client, f"{place}:{port}", tls, token)
        say(f"Serving Arrow Flight at {place}:{serving.port}")
        while not stop.is_set():  # a signal that one of gRPC's threads takes would not end a wait
            time.sleep(_SLICE_S)
        serving.stop(_DRAIN_S)


def _read_tls(cert: Path, key: Path) -> tuple[bytes, bytes]:
    """gRPC would only say that it could not start."""
    import ctypes
    import ssl

    texts = read_text(cert, "certificate").encode(), read_text(key, "key").encode()
    # In memory, so that the key reaches no disk. Conda's Python has no `os.memfd_create`.
    with open(ctypes.CDLL(None).memfd_create(b"tls", 0), "wb") as both:
        both.write(b"\n".join(texts))
        both.flush()
        try:
            path = f"/proc/self/fd/{both.fileno()}"
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(path, password="")
        except ssl.SSLError as error:
            raise BadRequest(
                f"{cert} and {key}: expected a PEM certificate and its key, with no password "
                f"({error.reason or 'not PEM'})"
            ) from None
    return texts
