"""The worker's sockets and its one thread."""

import os
import selectors
import signal
import socket
import time
from contextlib import ExitStack

import zmq

from bridge.config import IDLE_EXIT_S
from bridge.errors import BadRequest
from bridge.telemetry.publisher import QUEUED_EVENTS, Publisher
from bridge.wire import codec
from bridge.wire.messages import MAX_HEADER_BYTES
from bridge.wire.sockets import has_message
from bridge.worker import guard
from bridge.worker.attach import AttachListener
from bridge.worker.estate import Estate
from bridge.worker.facts import Facts
from bridge.worker.gate import Gate
from bridge.worker.guard import log
from bridge.worker.host import HostMemory
from bridge.worker.journal import Counter, Journal
from bridge.worker.line import Line
from bridge.worker.links import Link, Links
from bridge.worker.replies import Replies
from bridge.worker.service import Service
from bridge.worker.store import Store

_CHORES_S = 1.0
# While clients are busy the rings are drained on a timer, so that they need not ring for each note.
_BUSY_TICK_S = 0.005
_BUSY_FOR_S = 0.05
_MAX_FRAMES = 8
_QUEUED_REQUESTS = 4  # that ZeroMQ takes in from one connection, before it stops reading
_TRIM_S = 0.01  # between slices, while idle pages are given back
_CURVE_BYTES = 64  # more than encryption adds to a frame
_NO_PIECE = memoryview(b"")
_NOBLOCK = int(zmq.NOBLOCK)


def run(estate: Estate, supervisor: Line, supervisor_pid: int) -> int:
    """Serve until stopped, and give the exit status."""
    try:
        with ExitStack() as stack:
            loop = _Loop(stack, estate, supervisor, supervisor_pid)
            supervisor.send("ready")
            loop.run()
    except Exception as error:
        log.exception("the worker failed")
        supervisor.send("failure", f"it failed with {error!r}"[:1000])
        return 1
    return 0


class _Loop:
    def __init__(
        self, stack: ExitStack, estate: Estate, supervisor: Line, supervisor_pid: int
    ) -> None:
        settings, now = estate.settings, time.monotonic()
        journal, facts = Journal(estate.journal_words), Facts(estate.facts)
        self._store = store = Store(
            estate.segments,
            estate.capacity_bytes,
            settings.orphan_ttl_s,
            HostMemory().headroom,
            settings.device_capacity,
        )
        self._counters = journal.counters
        self._supervisor_pid = supervisor_pid
        self._idle_exit_s = settings.idle_exit_s
        self._last_wanted = now
        frame_bytes = max(settings.max_frame_bytes, MAX_HEADER_BYTES)

        context = stack.enter_context(zmq.Context())
        context.setsockopt(zmq.LINGER, 200)
        zap = stack.enter_context(context.socket(zmq.REP))
        self._events = stack.enter_context(context.socket(zmq.XPUB))
        self._events.setsockopt(zmq.SNDHWM, QUEUED_EVENTS)
        self._events.setsockopt(zmq.MAXMSGSIZE, 1024)
        link_events = stack.enter_context(context.socket(zmq.PAIR))
        self._router = stack.enter_context(context.socket(zmq.ROUTER))
        self._router.setsockopt(zmq.MAXMSGSIZE, frame_bytes + _CURVE_BYTES * bool(estate.keys))
        self._router.setsockopt(zmq.RCVHWM, _QUEUED_REQUESTS)
        self._replies = replies = Replies(self._router, frame_bytes)
        self._links = Links(self._router, link_events, self._lose_link)
        self._old_peers = Link(is_remote=True)  # they cannot be told apart
        stack.callback(self._router.disable_monitor)

        kept = journal.counters[Counter.EVENTS : Counter.SUBSCRIBED + 1]
        self._publisher = Publisher(self._events, store.ids, store.keeper.want_marks, kept)
        urls = list(estate.events), next(iter(list(estate.requests)[1:]), None)
        self._service = Service(
            settings, store, journal, facts, self._publisher, *urls, replies, now
        )

        self._gate = gate = Gate(zap, estate)
        self._estate, self._supervisor = estate, supervisor
        self._selector = stack.enter_context(selectors.DefaultSelector())
        self._selector.register(self._router.fileno(), selectors.EVENT_READ)
        for source, read in (
            (self._events, self._subscribe),
            (link_events, self._links.follow),
            (zap, gate.answer),
        ):
            self._selector.register(source.fileno(), selectors.EVENT_READ, read)
            read()  # its descriptor signals only once it has been found empty
        self._attach = AttachListener(estate, self._selector, self._service, supervisor)
        self._selector.register(supervisor.socket, selectors.EVENT_READ, self._listen_again)
        self._catch_signals(stack)
        gate.bind(self._events, estate.events)
        gate.bind(self._router, estate.requests)

    def _listen_again(self) -> None:
        """The supervisor has made a new socket file in place of one that was removed."""
        endpoint = self._estate.endpoint
        for _, path, listeners in self._supervisor.receive():
            for listener in listeners:
                listener.setblocking(False)
                if path == endpoint.attach_path:
                    self._attach.listen(listener)
                    continue
                with listener:
                    target = self._router if path == endpoint.path else self._events
                    self._gate.bind(target, {f"ipc://{path}": listener})

    def _catch_signals(self, stack: ExitStack) -> None:
        reader, writer = (stack.enter_context(end) for end in socket.socketpair())
        writer.setblocking(False)
        self._selector.register(reader, selectors.EVENT_READ, lambda: reader.recv(64))
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))

        def stop(*_: object) -> None:
            self._service.stopping = True

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, stop)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, (signal.SIGINT, signal.SIGTERM))

    def run(self) -> None:
        service, keeper = self._service, self._store.keeper
        busy_until = next_chores = 0.0
        while not service.stopping:
            now = time.monotonic()
            if guard.for_upkeep("follow the table", service.settle, now):
                busy_until = now + _BUSY_FOR_S
            if now >= next_chores:
                next_chores = now + (guard.for_upkeep("tidy up", self._chores, now) or _TRIM_S)
            due = min(next_chores, service.next_due(now))
            ticking = now < busy_until and not (service.backlog.for_room or service.backlog.on_gpu)
            if ticking:
                due = min(due, now + _BUSY_TICK_S)
            elif not keeper.doze():
                due = now
            if guard.for_peer("serve", self._serve, now, due, ticking):
                self._last_wanted = now = time.monotonic()
                busy_until = now + _BUSY_FOR_S
            keeper.wake()
        service.settle(time.monotonic())
        self._publisher.send_position(stopping=True)

    def _serve(self, now: float, due: float, whole_tick: bool) -> bool:
        """Wait for the sockets once, or until `due`. True if there was a request.

        A ZeroMQ descriptor signals only changes, and a send may use the signal up. So each socket
        is asked for its state after its last use and before any wait.
        """
        service, backlog = self._service, self._service.backlog
        if has_message(self._events):
            guard.for_peer("read a subscription", self._subscribe)
            due = now  # there may be more
        served = False
        while True:
            pending = has_message(self._router)
            for key, _ in self._selector.select(0 if pending else due - now):
                if key.data:
                    guard.for_peer("read a socket", key.data)
                    whole_tick = False
                else:
                    pending = True
            now = time.monotonic()
            # Requests come last, so that one sent after a death sees its effect.
            served |= pending and self._receive(now)
            waits = backlog.for_room or backlog.on_gpu or (served and backlog.asleep)
            if not whole_tick or now >= due or waits or service.stopping:
                return served

    def _lose_link(self, link: Link) -> None:
        self._service.lose_link(link, time.monotonic())

    def _subscribe(self) -> None:
        self._service.settle(time.monotonic())  # what came before is not the subscriber's business
        self._publisher.accept_subscriptions()

    def _chores(self, now: float) -> float:
        """Returns the time until the next round."""
        self._service.tidy(now)
        self._publisher.send_position()
        self._service.stopping |= os.getppid() != self._supervisor_pid
        if self._counters[Counter.ORPHANED] and self._idle_exit_s is None:
            self._idle_exit_s = IDLE_EXIT_S
        if not self._service.is_idle():
            self._last_wanted = now
        elif self._idle_exit_s is not None and now - self._last_wanted > self._idle_exit_s:
            self._service.stopping = True
            return 0
        return _TRIM_S if self._store.trim(now) else min(_CHORES_S, self._service.sessions.tick_s)

    def _receive(self, now: float) -> bool:
        """Frames: the sender, a REQ socket's envelope up to an empty frame, a request, a piece."""
        recv = self._router.recv
        try:
            route = [recv(_NOBLOCK)]
        except zmq.Again:  # the signal was for something else, such as a new peer
            return False
        frames = [frame := recv(copy=False)]
        count = 1
        while frame.more:
            frame = recv(copy=False)
            if (count := count + 1) <= _MAX_FRAMES:
                frames.append(frame)
        for position, frame in enumerate(frames[:-1], start=1):
            if not len(frame):
                route += [frame.bytes for frame in frames[:position]]
                del frames[:position]
                break
        header, link = frames[0].bytes, self._links.link_of(frames[0])
        if not self._replies.admit(link or self._old_peers, route, header):
            return True
        if link is None:
            error = BadRequest("this peer's framing is too old: use ZMTP 3, as in ZeroMQ 4")
            self._replies.refuse(self._old_peers, route, codec.request_id(header), error)
            return True
        if len(frames) > 2 or count > _MAX_FRAMES:
            error = BadRequest("a message is one request frame and at most one piece of data")
            self._replies.refuse(link, route, codec.request_id(header), error)
        else:
            piece = frames[1].buffer if frames[1:] else _NO_PIECE
            self._service.receive(route, frames[0], header, piece, link, now)
        if not link.is_up:  # its messages were still queued when it closed
            self._lose_link(link)
        return True
