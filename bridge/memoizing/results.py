"""Where a memoized function's results are kept, and how they are stored and opened."""

from contextlib import suppress
from typing import Any

from bridge._native import Progress
from bridge.client.builds.making import Unshareable
from bridge.client.cache_home import CacheHome
from bridge.client.connection import Connection, Live
from bridge.client.decoder import Decoder
from bridge.codecs import registry
from bridge.errors import UnsupportedType
from bridge.frameworks.known import Choice
from bridge.tensors.context import Context
from bridge.tensors.payload import Payload
from bridge.wire import messages as m


class Results(CacheHome):
    is_memoized = True

    def __init__(self, live: Live, request: m.OpenCache, choice: Choice, is_readonly: bool) -> None:
        def decoder_of(connection: Connection) -> Decoder:
            return Decoder.for_own_values(connection.context.pickling(), choice, is_readonly)

        super().__init__(live, request, decoder_of)
        self._converts = choice != Choice()

    def encode(self, value: Any, context: Context, progress: Progress) -> Payload:
        """A pickle keeps an object exactly, but `framework` cannot reach the tensors in one."""
        try:
            if context.can_pass_pickles and not self._converts:
                with suppress(UnsupportedType):
                    return registry.encode_exactly(value, context.pickling(), progress)
            return registry.encode(value, context.pickling(), progress)
        except UnsupportedType as error:
            if not context.can_pass_pickles:
                context.fall_back(context.fallback_reason("tree"))
                raise Unshareable from None
            raise UnsupportedType(
                f"the result of {self.name.partition('/')[2]} cannot be stored: {error}. Return "
                "only what can be pickled, such as a list in place of a generator, and make locks, "
                "files and connections outside the function; or use bridge.register"
            ) from error
