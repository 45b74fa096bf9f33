"""What a built value was built from. It is kept in the details of the value's handle."""

from typing import Annotated, Literal

import msgspec

from bridge._native import CACHES

NAMES_CACHE = CACHES - 1  # has the versions that names do not have now, with the name as the key
DATASETS_CACHE = "bridge/datasets"  # the name of the cache that has the data of shared datasets

LATEST_TIME = 1e11

InputKind = Literal[
    "file", "folder", "listing", "pattern", "named", "source", "variable", "output", "unchecked"
]
Time = Annotated[float, msgspec.Meta(ge=0, le=LATEST_TIME)]  # seconds since the epoch


class Input(msgspec.Struct, frozen=True, array_like=True):
    """Something outside the process that a build has read, such as a file."""

    kind: InputKind
    subject: bytes  # a path, or a name
    digest: bytes
    outputs: tuple[bytes, ...] = ()  # files among those of a folder, which the build itself wrote


class Manifest(msgspec.Struct, frozen=True, array_like=True):
    function: Annotated[str, msgspec.Meta(max_length=255)]
    fingerprint: bytes  # of all that is known before a build: code, libraries and values
    built_at: Time
    duration_s: Time
    expires_at: Time | None = None
    inputs: tuple[Input, ...] = ()
    parts: bytes = b""  # of the fingerprint. They serve only to explain the next build.
