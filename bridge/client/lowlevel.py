"""What integrations, commands and the asyncio client may do beyond the public `Client`."""

import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from bridge import _native
from bridge._native import DeviceBlock, ExportOptions, Region
from bridge.client.cache import Cache
from bridge.client.cache_keys import encode_key
from bridge.client.client import Client
from bridge.client.decoder import Convert, Decoder
from bridge.codecs import registry
from bridge.codecs.copies.footprint import CopiedPart
from bridge.codecs.registry import Encode
from bridge.common.policy import REBUILT
from bridge.common.waiting import DEFAULT
from bridge.errors import BridgeError, HandleNotFound, InvalidKind, WorkerUnavailable
from bridge.gpu import api as gpu_api
from bridge.ref import Ref, RefLike
from bridge.tensors.host import HostTensor
from bridge.tensors.payload import Payload
from bridge.tensors.sources import Array
from bridge.wire import messages as m
from bridge.wire.descriptor import Details, Layout, decode_layout, encode
from bridge.wire.listings import all_entries


class LowLevel:
    def __init__(self, client: Client) -> None:
        self._connection = client._connection
        self._context = self._connection.context

    @classmethod
    def live(cls, client: Client) -> "LowLevel":
        """Connects again first, if the service has been restarted. An instance never does."""
        client._live()
        return cls(client)

    # The connection

    def fallback_reason(self) -> str:
        """Why tensors have to be copied through requests. Empty if they need not."""
        return self._context.fallback_reason("dlpack")

    def fall_back(self, reason: str) -> None:
        """Raise if the settings forbid a copy for that reason, and otherwise warn once."""
        self._context.fall_back(reason)

    def keep_private(self, part: CopiedPart) -> None:
        """The same for a part of a value that each process is to have a copy of."""
        self._context.policy.check_fallback(REBUILT, str(part))
        self._context.warn_once(REBUILT, str(part), subject=part.name)

    def check_size(self, size_bytes: int, exact: bool = True) -> None:
        self._context.policy.check_size(size_bytes, exact)

    def require_worker(self) -> None:
        """Raises `WorkerUnavailable` if the client has disconnected, or sees its worker gone."""
        self._connection.transport.check_open()
        if session := self._context.session:
            session.require_worker()

    @property
    def session_id(self) -> int:
        return self._session().attachment.session

    @property
    def has_data_dir(self) -> bool:
        return self._connection.welcome.has_data_dir

    @property
    def worker_settings(self) -> dict[str, Any]:
        """Empty for a remote one."""
        return self._connection.welcome.settings

    def entries(self) -> Iterator[m.Entry]:
        return all_entries(self._connection.transport)

    # Handles

    def export(
        self,
        value: Any,
        options: ExportOptions,
        encoder: Encode | None = None,
        timeout_s: float | None = DEFAULT,
    ) -> str:
        """Gives the id of a transient handle. By default, the value is encoded as for `put`."""
        encoder = encoder or registry.encode
        with self._connection.undoing(timeout_s) as progress:
            self._connection.backend.export(
                encoder(value, self._context, progress), options, progress
            )
            return self._context.ids.format(progress.handle)

    def encode(self, value: Any, encoder: Encode) -> Payload:
        """The first step of `export`, for a caller that has to keep its result."""
        with self._connection.undoing() as progress:
            return encoder(value, self._context, progress)

    def put(self, payload: Payload, options: ExportOptions) -> Ref:
        ref: Ref = self._connection.export(lambda *_: payload, None, options)
        return ref

    def load(self, ref: RefLike, convert: Convert, for_host: bool = False) -> Any:
        decoder = Decoder(self._context, convert, for_host=for_host)
        return self._connection.backend.load(ref, False, decoder)

    def open_tensor(self, ref_id: str) -> HostTensor:
        """One that is on the host. Raises `InvalidKind` for any other value."""
        decoder = Decoder(self._context, lambda data: data, "dlpack")
        opened = self._connection.backend.load(ref_id, False, decoder)
        if not isinstance(opened, HostTensor):
            raise InvalidKind(f"the tensor {ref_id} is on a GPU")
        return opened

    def open_private(self, ref_id: str) -> HostTensor:
        """The same, in memory whose writes reach nobody else, even if the tensor is mutable."""
        opened = self.open_tensor(ref_id)
        return replace(opened, region=self._context.private(opened.region.as_read_only()))

    @staticmethod
    def find_entry(cache: Cache, key: str) -> str | None:
        """The id of its handle."""
        connection, number, _ = cache._home.current()
        return connection.backend.find_cached(number, encode_key(key), True)

    def take_private(self, ref_id: str) -> Array:
        """Takes a tensor on the host, as an array whose writes reach nobody else."""

        def convert(host: Any) -> Any:
            return replace(host, region=self._context.private(host.region)).numpy()

        return self._take(ref_id, convert)

    def take_own(self, ref_id: str) -> Array:
        """Takes a mutable tensor on the host that nobody else has, as an ordinary array."""

        def convert(host: Any) -> Any:
            return _as_own(host).numpy()

        return self._take(ref_id, convert)

    def take_page_locked(self, ref_id: str) -> Array:
        """Takes a mutable tensor of bytes, in page-locked memory if that can be had."""

        def convert(host: Any) -> Any:
            array = gpu_api.page_locked(host.region)
            return _as_own(host).numpy() if array is None else array

        return self._take(ref_id, convert)

    def _take(self, ref_id: str, convert: Convert) -> Array:
        array: Array = self._connection.backend.load(ref_id, True, Decoder(self._context, convert))
        return array

    def is_open(self, ref_id: str) -> bool:
        """One that a GPU has yet to write counts too."""
        return self._session().await_ready(self._context.ids.parse(ref_id), 0) is not False

    def discard(self, ref_id: str) -> None:
        """Close a handle. It never fails."""
        self._connection.backend.discard(self._context.ids.parse(ref_id))

    def close_with(self, owner: object, ref_id: str) -> None:
        """Close a handle once `owner` has been dropped in this process, and not in a forked one."""
        weakref.finalize(owner, self._close_in_session, ref_id, self.session_id)

    def _close_in_session(self, ref_id: str, session_id: int) -> None:
        with suppress(BridgeError):
            if self.session_id == session_id:
                self.discard(ref_id)

    def retain(self, ref_id: str, options: ExportOptions) -> str | None:
        """A new handle on the blocks of a tree. None if that has closed."""
        if (opened := self._session().open(self._context.ids.parse(ref_id))) is None:
            return None
        if isinstance(opened.buffers[0], DeviceBlock):
            try:
                gpu_api.await_written(self._context, ref_id, self._context.copy_timeout_s)
            except HandleNotFound:
                return None
        layout = replace(decode_layout(opened.layout), route="shared")
        with self._connection.undoing() as progress:
            descriptor = encode(layout), encode(Details())
            self._session().seal(opened.buffers, *descriptor, options, progress)
            return self._context.ids.format(progress.handle)

    def open_tree(self, ref_id: str) -> tuple[Layout, list[Region]]:
        """Its layout, and those of its buffers that are on the host."""
        if (opened := self._session().open(self._context.ids.parse(ref_id))) is None:
            raise self._context.not_found(ref_id)
        on_host = [buffer for buffer in opened.buffers if isinstance(buffer, Region)]
        return decode_layout(opened.layout), on_host

    def download(self, ref_id: str) -> Region:
        """Has the worker copy a tree's flat bytes, also those that are on a GPU."""
        request = m.Import(ref_id, "tree")
        _, copy = self._connection.requests.inline.fetch(request, "to_host")
        return copy.region

    def _session(self) -> _native.Session:
        self._connection.transport.check_open()
        if (session := self._context.session) is None:
            raise WorkerUnavailable("this process could not attach to its host's worker")
        return session


def _as_own(host: Any) -> Any:
    return replace(host, region=host.region.as_own()) if host.region.in_arena else host
