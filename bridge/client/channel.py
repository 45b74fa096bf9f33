"""The public channel, and the requests that come through one."""

import math
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from time import monotonic
from typing import Any, Self

from bridge.client.connection import Connection
from bridge.client.ends import AttachedEnd, End, Parcel, Received
from bridge.client.exports import export_value
from bridge.client.values import Getter
from bridge.client.waiting import DEFAULT, limit_of, or_none, until
from bridge.descriptor import make_labels
from bridge.errors import (
    BadRequest,
    BridgeError,
    ChannelClosed,
    UnsupportedType,
    WaitTimeout,
    channel_closed,
)
from bridge.formats import frameworks
from bridge.wire import messages as m

Framework = str | Sequence[str] | None

_label = partial(make_labels, "python", None, ttl_s=None, transient=True)


class Channel:
    """A bounded queue between processes, from `Client.channel`. Any thread may use it.

    It is open until `close`, until it is dropped, or until its client disconnects.
    """

    def __init__(
        self, client: object, connection: Connection, request: m.Open, framework: Framework
    ) -> None:
        frameworks.parse(framework)
        self._client = client  # dropping that would disconnect it
        self._connection = connection
        self._request = request
        self._framework = framework
        self._closed = False
        self._default_s = self._limit(DEFAULT)
        self._unopened: deque[tuple[Received, Framework]] = deque()
        self._open()

    @property
    def name(self) -> str:
        return self._request.name

    @property
    def depth(self) -> int:
        """Its group's, or else the channel's, as it was when this was opened."""
        return self._end.port.depth

    @property
    def overflow(self) -> str:
        return self._end.port.overflow

    def send(self, value: Any, *, timeout_s: float | None = DEFAULT) -> None:
        """Queue anything that `put` takes. Waits while the channel is full."""
        limit_s = self._default_s if timeout_s is DEFAULT else self._limit(timeout_s)
        self._send(self._live_end(), value, False, limit_s)

    def receive(self, timeout_s: float | None = DEFAULT, *, framework: Framework = None) -> Any:
        """The oldest item. Raises `ChannelClosed` once the channel is finished and drained."""
        limit_s = self._default_s if timeout_s is DEFAULT else self._limit(timeout_s)
        return self._receive(False, limit_s, framework)[0]

    def __iter__(self) -> Iterator[Any]:
        """Each item, waiting for ever, until the channel is finished and drained."""
        with until_finished():
            while True:
                yield self._receive(False, math.inf, None)[0]

    def request(
        self, value: Any, *, timeout_s: float | None = DEFAULT, framework: Framework = None
    ) -> Any:
        """Send `value` to a receiver that iterates over `requests()`, and give its reply."""
        end, limit_s, started = self._live_end(), self._limit(timeout_s), monotonic()
        framework = self._chosen(framework)
        handle, call = self._send(end, value, True, limit_s)
        left_s, reply = max(limit_s - (monotonic() - started), 0), None
        try:
            reply = until(left_s, end.slice_s, end.await_reply, call, handle, framework is None)
        finally:
            if reply is None:
                end.hang_up(call, handle)
        if reply is None:
            raise WaitTimeout(f"no reply came through channel {self.name!r} within {limit_s:g} s")
        return self._value(reply[0], framework)

    def requests(self) -> "Iterator[Request]":
        """Each item as a `Request`, waiting for ever, until the channel is finished and drained."""
        with until_finished():
            while True:
                yield next_request(self)

    def wait_for_groups(self, count: int, *, timeout_s: float | None = DEFAULT) -> None:
        """Wait until that many groups have a receiver, so that none of them misses an item."""
        if not isinstance(count, int) or not 0 <= count <= m.MAX_GROUPS:
            raise BadRequest(f"count: expected 0 to {m.MAX_GROUPS} groups, got {count!r}")
        end, limit_s = self._live_end(), self._limit(timeout_s)

        def attempt(wait_s: float) -> object:
            return or_none(partial(end.ask, m.AwaitGroups, count=count, wait_s=wait_s))

        if until(limit_s, self._connection.slice_s, attempt) is None:
            raise WaitTimeout(f"channel {self.name!r} has under {count} groups after {limit_s:g} s")

    def finish(self) -> None:
        """Refuse further items from every sender. Receivers still get those that are queued."""
        self._live_end().ask(m.Finish)

    def delete(self) -> None:
        """Discard the channel and its items, for everyone. Its name is then free for a new one."""
        try:
            self._live_end().ask(m.Delete)
        except ChannelClosed as error:
            if error.reason != "deleted":
                raise

    def close(self) -> None:
        """Stop using it. The channel goes on for the others."""
        self._closed = True
        self._unopened.clear()
        if self._leave.detach() and self._end.forks == self._connection.forks:
            with suppress(BridgeError):
                self._connection.transport.call(m.Leave(self._end.port.channel), m.Done)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        group = "" if self._request.group is None else f" group={self._request.group!r}"
        return f"<bridge.Channel {self.name!r}{group}>"

    def _open(self) -> End:
        connection, request = self._connection, self._request
        direct = connection.direct
        self._end = AttachedEnd(connection, request, direct) if direct else End(connection, request)
        self._leave = weakref.finalize(self, self._end.leave)
        self._leave.atexit = False
        return self._end

    def _live_end(self) -> End:
        if self._closed:
            raise channel_closed(self.name, "closed")
        if self._end.forks == self._connection.forks:
            return self._end
        self._unopened.clear()  # the parent's
        return self._open()

    def _limit(self, timeout_s: float | None) -> float:
        return limit_of(timeout_s, self._connection.transport.timeout_s)

    def _chosen(self, framework: Framework) -> Framework:
        if framework is None:
            return self._framework
        frameworks.parse(framework)  # before an item is claimed
        return framework

    def _export(self, value: Any) -> int:
        connection = self._connection
        if (handle := connection.lane.export(value, None, True)) is not None:
            return handle
        ref = export_value(connection, value, _label)
        connection.await_written(ref)
        return connection.ids.parse(ref.ref)

    def _send(self, end: End, value: Any, as_request: bool, limit_s: float) -> tuple[int, int]:
        handle, call = self._export(value), None
        try:
            if (call := end.send(handle, as_request, 0.0)) is None and limit_s:
                call = until(limit_s, end.slice_s, end.send, handle, as_request)
        finally:
            if call is None:
                self._connection.discard(self._connection.ids.format(handle))
        if call is None:
            raise WaitTimeout(f"channel {self.name!r} is still full after {limit_s:g} s")
        return handle, call

    def _attempt(self, serve: bool, direct_arrays: bool, wait_s: float) -> Received | None:
        return self._live_end().receive(serve, direct_arrays, wait_s)

    def _receive(self, serve: bool, limit_s: float, framework: Framework) -> Received:
        framework = self._framework if framework is None else self._chosen(framework)
        end, received = self._live_end(), self._second_chance(framework) if self._unopened else None
        received = received or end.receive(serve, framework is None, 0.0)
        if received is None and limit_s:
            received = until(limit_s, end.slice_s, self._attempt, serve, framework is None)
        if received is None:
            raise WaitTimeout(f"nothing came through channel {self.name!r} within {limit_s:g} s")
        if type(received[0]) is not Parcel:
            return received
        try:
            return self._value(received[0], framework), received[1]
        except BaseException as error:
            if received[1]:
                self._end.fail(received[1], _text(f"the receiver could not open it: {error}"))
            elif isinstance(error, UnsupportedType):
                self._unopened.append((received, framework))
                error.add_note("The next receive gives this item if it names another framework.")
            raise

    def _second_chance(self, framework: Framework) -> Received | None:
        with suppress(IndexError):
            received, refused_by = self._unopened.popleft()
            return None if framework == refused_by else received
        return None

    def _value(self, found: Any, framework: Framework) -> Any:
        return Getter(self._connection, framework)(*found) if type(found) is Parcel else found


class Request:
    """One item from `Channel.requests`. If it is dropped unanswered, its sender's call fails."""

    def __init__(self, channel: Channel, value: Any, call: int) -> None:
        self.value = value
        self._channel = channel
        self._end = channel._end
        self._calls = [call]  # emptied in one step by whichever thread answers

    def reply(self, value: Any) -> None:
        """Answer with anything that `put` takes. If nobody waits any more, it is discarded."""
        handle = self._channel._export(value) if any(self._calls) else 0
        try:
            if call := self._claim():
                self._end.reply(call, handle)
        except BaseException:
            if handle:
                connection = self._channel._connection
                connection.discard(connection.ids.format(handle))
            raise

    def fail(self, message: object) -> None:
        """Make the sender's call raise `RequestFailed`, with this text."""
        text = _text(str(message))
        if call := self._claim():
            self._end.fail(call, text)

    def __del__(self) -> None:
        if self._calls:
            self._end.drop(self._calls.pop())

    def _claim(self) -> int:
        try:
            return self._calls.pop()
        except IndexError:
            raise BadRequest("this request has been answered already") from None


def next_request(channel: Channel) -> Request:
    return Request(channel, *channel._receive(True, math.inf, None))


def _text(message: str) -> str:
    return message.encode(errors="backslashreplace").decode()[: m.MAX_ERROR_CHARACTERS]


@contextmanager
def until_finished() -> Iterator[None]:
    try:
        yield
    except ChannelClosed as error:
        if error.reason not in ("finished", "closed"):
            raise
