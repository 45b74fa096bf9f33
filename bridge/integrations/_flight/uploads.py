"""Takes an upload a batch at a time. It gets its name only once all of it has been checked."""

import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa

from bridge.client.lowlevel import LowLevel
from bridge.codecs import arrow, arrow_checks
from bridge.errors import BadRequest, StorageError
from bridge.files.streams import Contents, Write
from bridge.files.tables import read_arrow_stream
from bridge.integrations._flight import tensors
from bridge.wire.descriptor import Layout
from bridge.wire.export_options import make_options


def store(target: LowLevel, name: str, context: Any, reader: Any, writer: Any) -> None:
    put = partial(target.put, options=make_options("flight", name=name))
    schema, batches = reader.schema, _checked(context, reader, writer)
    if form := tensors.form_of(schema):

        def copy_to(write: Write) -> None:
            last = b""  # held back, since a remote worker takes the last byte for the end
            for part in tensors.data_of(batches, form):
                write(last)
                last = part
            write(last)

        if not form.size_bytes:
            copy_to(lambda _: None)
        put(
            Contents(
                Layout("dlpack", form.dtype, form.shape, form.size_bytes), copy_to, form.fields
            )
        )
        return
    # A block needs its size beforehand, so a table goes through a file that has no name.
    try:
        with tempfile.TemporaryFile() as file:
            with pa.ipc.new_stream(file, schema, options=arrow.WRITE) as out:
                for batch in batches:
                    out.write_batch(batch)
                    target.check_size(file.tell(), exact=False)
            file.flush()
            put(read_arrow_stream(file, lambda _: None, target.check_size))
    except OSError as error:
        if not error.errno:
            raise
        folder = tempfile.gettempdir()
        raise StorageError(f"cannot keep the upload in {folder}: {error.strerror}") from None


def _checked(context: Any, reader: Any, writer: Any) -> Iterator[Any]:
    for chunk in reader:
        if chunk.data is not None:
            arrow_checks.check_values(chunk.data)
            yield chunk.data
    # Flight ends a stream that has broken as it ends a whole one. Only a write tells them apart.
    writer.write(pa.py_buffer(b""))
    if context.is_cancelled():
        raise BadRequest("the upload was cancelled")
