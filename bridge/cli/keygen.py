from typing import Annotated

import typer

from bridge.common import keys
from bridge.common.display import printable


def keygen(
    name: Annotated[str, typer.Argument(help="The files' path, without a suffix.")] = "bridge",
) -> None:
    """Make a key pair for a worker or a remote client: NAME.key and NAME.key_secret."""
    public, secret = map(printable, keys.create(name))
    print(f"Wrote {public}, for the other side, and {secret}, to keep")
