# These need a worker of 64 MiB or more at $BRIDGE_ENDPOINT. `tests/system/languages` starts one.
# The tests of Nx and :telemetry run only if those are on the path, as with ERL_LIBS.
has_nx = match?({:ok, _}, Application.ensure_all_started(:nx))
ExUnit.start(capture_log: true, exclude: [if(has_nx, do: :without_nx, else: :with_nx)])
