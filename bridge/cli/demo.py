from typing import Annotated

import typer


def demo(
    endpoint: Annotated[
        str | None,
        typer.Option(metavar="ipc://PATH", help="Use this worker instead of starting one."),
    ] = None,
) -> None:
    """Hand a tensor and a table to a second process, check them, and time it beside pickling."""
    from bridge.cli import showcase  # loads NumPy and pyarrow, which `bridge serve` must not

    showcase.run(endpoint)
