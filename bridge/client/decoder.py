"""One way of importing: which handles it takes, where their data goes, and what it becomes."""

import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
from msgspec.structs import replace

from bridge._native import Progress, Reader, Readers, Region
from bridge.client.view import View, view_reader
from bridge.codecs import registry, tensor, tree_reader
from bridge.codecs.stored import Data, Stored
from bridge.common import interrupt
from bridge.common.cooperative import offloaded
from bridge.errors import MissingFramework, invalid_kind
from bridge.frameworks.known import Choice, split_origin
from bridge.gpu import api as gpu_api
from bridge.tensors.context import Context
from bridge.tensors.host import HostTensor, dense_reader, is_plain
from bridge.wire.descriptor import Details, Kind, Layout, decode_layout, encode

Convert = Callable[[Any], Any]  # takes `stored.Data`. It runs before a take closes the handle.

_MOST_COPIED_BYTES = 4096  # a write would copy this much, and a process has only so many mappings


class NeedsRequests(Exception):
    """The settings forbid sharing this handle's kind of data."""

    def __init__(self, kind: Kind) -> None:
        self.kind = kind


class Decoder(Readers):
    def __init__(
        self,
        context: Context,
        convert: Convert,
        kind: Kind | None = None,
        device: Any = None,
        choice: Choice | None = None,
        for_host: bool = False,
        is_own: bool = False,
    ) -> None:
        """`choice` says that `convert` is the registry's `decode` with that choice.

        `for_host` says that it has no use for data on a GPU.
        `is_own` says that `convert` first makes the data writable.
        """
        self.context, self.convert, self.kind, self._device = context, convert, kind, device
        if device is not None:
            gpu_api.parse_device(device)  # before anything is opened or taken
        self._for_host, self._importer = (
            for_host,
            partial(gpu_api.Importer, context, device, for_host),
        )
        compile_reader = partial(_compile, context, convert, kind, device, self._importer)
        if is_own:
            super().__init__(partial(_compile_own, compile_reader, choice or Choice()))
        else:
            super().__init__(partial(compile_reader, choice))

    @classmethod
    def for_values(cls, context: Context, choice: Choice) -> "Decoder":
        convert = partial(registry.decode, choice=choice)
        return cls(context, convert, choice=choice, for_host=choice.tensors == "numpy")

    @classmethod
    def for_own_values(cls, context: Context, choice: Choice, shares_gpus: bool) -> "Decoder":
        """Its caller may write to every array, and nobody else sees that."""

        def convert(data: Data) -> Any:
            return registry.decode(_as_own(data, shares_gpus), choice)

        return cls(context, convert, choice=choice, for_host=choice.tensors == "numpy", is_own=True)

    def unconverted(self) -> "Decoder":
        """One that gives what this would give to `convert`."""
        return Decoder(self.context, lambda data: data, for_host=self._for_host)

    def read_copy(self, copy: "Copy", is_taken: bool) -> Any:
        """An item that is taken already is the caller's own to write to."""
        region = copy.region if is_taken else copy.region.as_read_only()
        details, context = encode(copy.details), self.context
        data = _data_of(context, copy.layout, False, copy.ref_id, [region], details, copy.progress)
        if isinstance(data, HostTensor) and (self._device is not None or copy.layout.uuid):
            data = offloaded(partial(self._importer(copy.progress).from_copy, data, is_taken))
        return self.convert(data)


class Copy(NamedTuple):
    """A handle's data, as the inline route has brought it."""

    ref_id: str
    region: Region
    layout: Layout
    details: Details
    progress: Progress


def _data_of(
    context: Context,
    layout: Layout,
    is_reported: bool,
    ref_id: str,
    buffers: list[Region],
    details: bytes,
    progress: Progress,
    on_gpus: Sequence[gpu_api.DeviceTensor] = (),
) -> Data:
    if layout.kind != "dlpack":
        if layout.mutable:
            buffers = [region.as_writable() for region in buffers]
        return Stored(layout, details, buffers, context, progress, ref_id, on_gpus)
    region = buffers[0]
    exposed = region.as_writable() if layout.mutable else region
    return HostTensor(ref_id, layout, details, context, is_reported, exposed, region.writable)


def _compile(
    context: Context,
    convert: Convert,
    kind: Kind | None,
    device: Any,
    importer_for: Callable[[Progress], gpu_api.Importer],
    choice: Choice | None,
    encoded_layout: bytes,
) -> Reader:
    """Decide once how to read every handle that has this layout."""
    layout = decode_layout(encoded_layout)

    def refuse(ref_id: str, *_: object) -> NoReturn:
        if kind not in (None, layout.kind):
            raise invalid_kind(ref_id, layout.kind)
        raise NeedsRequests(layout.kind)

    def read_on_gpu(ref_id: str, buffers: Any, details: bytes, progress: Progress) -> Data:
        importer = importer_for(progress)
        if layout.kind == "dlpack":
            return offloaded(partial(importer.from_table, ref_id, buffers[0], layout, details))
        on_gpus, on_host = offloaded(partial(importer.tree_from_table, ref_id, buffers, layout))
        return _data_of(context, layout, True, ref_id, on_host, details, progress, on_gpus)

    if kind not in (None, layout.kind) or context.policy.fallback_reasons[layout.kind]:
        return Reader(partial(_read, refuse, convert), 0, is_direct=False)
    if layout.uuid or device is not None:
        return Reader(partial(_read, read_on_gpu, convert), 0, is_direct=False)
    if dense := array_reader(layout, Choice("numpy") if convert is View else choice):
        return view_reader(dense, layout, context) if convert is View else dense
    reader = Reader(
        partial(_read, partial(_data_of, context, layout, True), convert), layout.size_bytes
    )
    return reader if choice is None else _with_shortcut(reader, layout, choice)


def _compile_own(
    compile_reader: Callable[[Choice | None, bytes], Reader],
    choice: Choice,
    encoded_layout: bytes,
) -> Reader:
    layout = decode_layout(encoded_layout)
    reader = compile_reader(None, encoded_layout)
    if not reader.is_direct or layout.kind != "dlpack" or layout.size_bytes <= _MOST_COPIED_BYTES:
        return reader
    if dense := array_reader(layout, choice):
        return reader.adopting(dense, np.asarray)
    return _with_shortcut(reader, layout, choice)


def _as_own(data: Data, shares_gpus: bool) -> Data:
    """Copies what is on a GPU, unless it `shares_gpus`."""
    if isinstance(data, HostTensor):
        return replace(data, region=_writable(data.region, data.context), is_own=True)
    if isinstance(data, Stored) and data.layout.kind == "tree":
        data.buffers = [_writable(region, data.context) for region in data.buffers]
    return as_received(data, may_come_again=not shares_gpus)


def _writable(region: Region, context: Context) -> Region:
    if region.size > _MOST_COPIED_BYTES or not region.in_arena:
        return context.private(region)
    copy = Region.allocate(region.size)
    memoryview(copy)[:] = memoryview(region)
    return copy


def _with_shortcut(reader: Reader, layout: Layout, choice: Choice) -> Reader:
    """Lets native code read what the codec would read without any decision of its own."""
    if layout.kind == "tree":
        return reader if layout.mutable else reader.for_trees(tree_reader.decoder_for(choice))
    has_form = split_origin(layout.framework)[1]
    if not has_form and (dense := array_reader(layout, Choice("numpy"))):
        framework = tensor.framework_for(choice, layout.framework, False)
        with suppress(MissingFramework):  # the codec will say so
            tensor.load_chosen(framework, choice)
        if adopt := framework.adopters.get(layout.dtype):
            return reader.adopting(dense, adopt)
    return reader


def _read(find: Callable[..., Data], convert: Convert, *arguments: Any) -> Any:
    try:
        value = convert(find(*arguments))
        interrupt.check()
    except BaseException as error:
        # These frames would keep the blocks pinned for as long as the error is kept.
        value, arguments = None, ()
        traceback.clear_frames(error.__traceback__)
        raise
    return value


def as_received(data: Data, may_come_again: bool) -> Data:
    """An item of a channel that has data on a GPU, with what its receiver may write to."""
    if not isinstance(data, Stored):
        return offloaded(partial(gpu_api.unshared, data)) if may_come_again else data
    if data.layout.uuid and not data.layout.mutable:
        data.buffers = [data.context.private(region) for region in data.buffers]
    if data.on_gpus and may_come_again:
        data.on_gpus = offloaded(lambda: [*map(gpu_api.unshared, data.on_gpus)])
    return data


def array_reader(layout: Layout, choice: Choice | None) -> Reader | None:
    """The reader that the tensor codec would come to, if the value is a plain NumPy array."""
    if choice is None or layout.kind != "dlpack":
        return None
    is_numpy = (choice.tensors or layout.framework or "numpy") == "numpy"
    is_simple = is_plain(layout) and not (layout.mutable or layout.uuid)
    return dense_reader(layout.dtype, layout.shape) if is_numpy and is_simple else None
