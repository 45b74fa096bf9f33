"""The process that `launch` starts: `python -m bridge.supervisor SETTINGS OWNER [SCRATCH...]`.

The owner is a process's id, or 0 for none. The last line of output is JSON: the URLs once it is
serving, or else a `Failure`. Anything further goes to the log beside its sockets.
"""

import os
import sys
from contextlib import suppress

import msgspec

from bridge.common.config import Settings
from bridge.common.endpoint import Endpoint
from bridge.errors import BridgeError
from bridge.supervisor.watch import run
from bridge.wire import encoding
from bridge.worker.recovery.inherited import InheritedState


def main(settings_json: str, owner: str, *scratch: str) -> None:
    owner_pid = int(owner) or None
    if owner_pid is None and os.fork():
        os._exit(0)  # so that the worker is no child of whoever wanted it first
    settings = msgspec.json.decode(settings_json, type=Settings)
    endpoint = Endpoint.resolve(settings.endpoint)

    report = [os.dup(1)]

    def tell(message: object) -> None:
        # Even if the starter has gone, other clients may want this worker.
        with suppress(BrokenPipeError), open(report.pop(), "wb") as pipe:
            pipe.write(msgspec.json.encode(message) + b"\n")

    def start_log() -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_TRUNC | os.O_NOFOLLOW
        log = os.open(endpoint.log_path, flags, 0o600)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.close(log)

    def on_ready(inherited: InheritedState) -> None:
        tell(list(inherited.requests))

    try:
        run(endpoint, settings, on_ready, owner_pid, start_log, scratch)
    except BridgeError as error:
        if report:
            tell(encoding.to_failure(error))
        sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
