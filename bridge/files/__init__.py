"""Files to handles and back, with about one copy of the data in memory."""

import io
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO

from bridge.client.client import Client
from bridge.client.lowlevel import LowLevel
from bridge.codecs import registry
from bridge.codecs.stored import Data, Stored
from bridge.codecs.table import decode_arrow
from bridge.errors import BadRequest
from bridge.files.streams import Contents, CountingWriter, OnProgress, Origin, reading
from bridge.frameworks.known import PLAIN
from bridge.frameworks.pandas import with_named_series
from bridge.ref import Ref
from bridge.wire.descriptor import decode_details
from bridge.wire.export_options import check_data_dir, make_options

# Each format's module, and its name there: `read_NAME` and `write_NAME`.
_FORMATS = {
    ".npy": ("arrays", "npy"),
    ".npz": ("arrays", "npz"),
    ".safetensors": ("safetensors", "safetensors"),
    ".arrow": ("tables", "arrow"),
    ".feather": ("tables", "arrow"),
    ".ipc": ("tables", "arrow"),
    ".arrows": ("tables", "arrow_stream"),
    ".parquet": ("tables", "parquet"),
}


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise BadRequest(
            f"{path}: expected a name that ends in one of {', '.join(_FORMATS)}, "
            "or else --raw for a file's bytes as they are"
        )


def _function(verb: str, path: Path, is_raw: bool) -> Any:
    if not is_raw:
        check_suffix(path)
    module, name = ("raw", "raw") if is_raw else _FORMATS[path.suffix.lower()]
    return getattr(import_module(f"{__name__}.{module}"), f"{verb}_{name}")


def put(
    client: Client,
    path: Path,
    name: str | None,
    ttl_s: float | None,
    on_progress: OnProgress,
    persist: bool | None = None,
    is_raw: bool = False,
) -> Ref:
    """Of a file, or of a folder of them."""
    target = LowLevel(client)
    options = partial(make_options, "file", name=name, ttl_s=ttl_s, persist=persist)
    options()  # a bad one is refused before the file is read
    if persist:
        check_data_dir(target.has_data_dir)
    with reading(path), ExitStack() as stack:
        if path.is_dir() and not is_raw:
            from bridge.files.folders import read_folder

            contents: Contents = read_folder(stack, path, on_progress, target.check_size)
        elif path.is_fifo():  # opening it would wait for a writer
            raise io.UnsupportedOperation
        else:
            read = _function("read", path, is_raw)
            contents = read(stack.enter_context(open(path, "rb")), on_progress, target.check_size)
        return target.put(contents, options(contents.metadata))


def get(
    client: Client, id_or_name: str, path: Path, on_progress: OnProgress, is_raw: bool = False
) -> int:
    """Replaces the file, whole or not at all, and gives its size."""
    write = _function("write", path, is_raw)

    def convert(data: Data) -> tuple[Any, Origin, int]:
        layout = data.layout
        origin = Origin(decode_details(data.details).metadata, layout.framework)
        if isinstance(data, Stored) and layout.kind == "arrow":
            # As it is stored, so a series keeps its name and its index.
            return (
                with_named_series(decode_arrow(data), layout.framework),
                origin,
                layout.size_bytes,
            )
        return registry.decode(data, PLAIN), origin, layout.size_bytes

    value, origin, size_bytes = LowLevel(client).load(id_or_name, convert, for_host=True)
    try:
        with _replacing(Path(os.path.realpath(path))) as file:
            write(out := CountingWriter(file, size_bytes, on_progress), value, origin)
    except OSError as error:
        raise BadRequest(f"{path}: cannot write it: {error.strerror or error}") from None
    return out.written


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """Where the system allows, the file has no name until it is whole, so even a kill is clean."""
    spare = path.with_name(f".bridge-{os.urandom(8).hex()}")
    try:
        fd, is_named = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o666), False
    except OSError:
        fd, is_named = os.open(spare, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666), True
    try:
        with open(fd, "wb") as file:
            with suppress(FileNotFoundError):
                os.fchmod(fd, path.stat().st_mode & 0o777)
            yield file
            file.flush()
            os.fsync(fd)
            if not is_named:  # Python follows the link only when it is given a directory too
                os.link(f"/proc/self/fd/{fd}", spare, src_dir_fd=fd, follow_symlinks=True)
        os.replace(spare, path)
    finally:
        with suppress(OSError):
            spare.unlink()
