# These need a worker of 64 MiB or more at $BRIDGE_ENDPOINT. `tests/languages` starts one.
ExUnit.start(capture_log: true)
