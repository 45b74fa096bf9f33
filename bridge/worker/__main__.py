"""The process that `bridge.launch` starts: `python -m bridge.worker SETTINGS [OWNER_PID]`.

Its last line of output is JSON: null once it is serving, or else a `Failure`. It then lets go of
that pipe, and writes anything further to the log beside its sockets.
"""

import os
import sys
from contextlib import suppress

import msgspec

from bridge.config import Settings
from bridge.endpoint import Endpoint
from bridge.errors import BridgeError
from bridge.wire import codec
from bridge.worker.loop import run


def main(settings_json: str, owner_pid: str | None = None) -> None:
    if owner_pid is None and os.fork():
        os._exit(0)  # so that the worker is no child of whoever wanted it first
    settings = msgspec.json.decode(settings_json, type=Settings)
    endpoint = Endpoint.resolve(settings.endpoint)

    def on_ready(_: int) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
        log = os.open(endpoint.log_path, flags, 0o600)
        with suppress(BrokenPipeError):  # whoever started us has died; others may want us
            os.write(1, b"null\n")
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.close(log)

    try:
        run(endpoint, settings, on_ready, None if owner_pid is None else int(owner_pid))
    except BridgeError as error:
        os.write(1, msgspec.json.encode(codec.to_failure(error)) + b"\n")
        sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
