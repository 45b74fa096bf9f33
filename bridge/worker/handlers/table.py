"""All the handlers, and the way from a request to its own."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import msgspec

from bridge.wire.operations import OPERATIONS
from bridge.worker.handlers.admin import AdminHandlers
from bridge.worker.handlers.builds import BuildHandlers
from bridge.worker.handlers.caches import CacheHandlers
from bridge.worker.handlers.channel_proxy import ChannelProxy
from bridge.worker.handlers.channels import ChannelHandlers
from bridge.worker.handlers.claims import ClaimHandlers
from bridge.worker.handlers.downloads import DownloadHandlers
from bridge.worker.handlers.loans import LoanHandlers
from bridge.worker.handlers.locks import LockHandlers
from bridge.worker.handlers.names import NameHandlers
from bridge.worker.handlers.objects import ObjectHandlers
from bridge.worker.handlers.parts import Parts
from bridge.worker.handlers.stopping import StoppingHandlers
from bridge.worker.handlers.uploads import UploadHandlers
from bridge.worker.net.replies import Piece
from bridge.worker.store.wait_queue import PendingRequest, WaitQueue

Handler = Callable[[Any, PendingRequest, float], Any]


class Handlers:
    """Each attribute is named after its module, as the table of operations refers to it."""

    def __init__(
        self,
        parts: Parts,
        wait_queue: WaitQueue,
        poll: Callable[[float], object],
        urls: tuple[list[str], str | None],
    ) -> None:
        self.objects = objects = ObjectHandlers(parts)
        self.uploads = UploadHandlers(parts, objects)
        self.downloads = DownloadHandlers(parts, objects)
        self.loans = LoanHandlers(parts, wait_queue)
        self.names = NameHandlers(parts, objects)
        self.locks = LockHandlers(parts)
        self.caches = CacheHandlers(parts)
        self.builds = BuildHandlers(parts, objects, wait_queue)
        self.claims = ClaimHandlers(parts)
        self.channel_proxy = ChannelProxy(parts, objects, self.downloads, self.claims)
        self.channels = ChannelHandlers(parts, self.channel_proxy, self.claims)
        self.admin = AdminHandlers(parts, wait_queue, self.channel_proxy, poll, urls)
        self.stopping = StoppingHandlers(parts, wait_queue, self.claims)
        # An operation with no handler stops the worker from starting.
        self._by_request: dict[type, Handler] = {
            operation.request: attrgetter(operation.handler)(self) for operation in OPERATIONS
        }

    def answer(self, pending: PendingRequest, now: float) -> tuple[msgspec.Struct, Piece | None]:
        if pending.resume:
            return pending.resume(), None
        answer = self._by_request[type(pending.request)](pending.request, pending, now)
        return answer if isinstance(answer, tuple) else (answer, None)
