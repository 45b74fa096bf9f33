"""The worker's sockets and its one thread."""

import os
import resource
import selectors
import signal
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

import zmq

from bridge._native import Region
from bridge.config import IDLE_EXIT_S, Settings
from bridge.endpoint import Endpoint
from bridge.errors import BadRequest, WorkerUnavailable
from bridge.sizes import short_size
from bridge.telemetry.publisher import QUEUED_EVENTS, Publisher
from bridge.wire import codec
from bridge.wire.messages import MAX_HEADER_BYTES
from bridge.wire.sockets import has_message
from bridge.worker.attach import AttachListener
from bridge.worker.backlog import Route
from bridge.worker.claim import claim
from bridge.worker.host import HostMemory
from bridge.worker.links import Links
from bridge.worker.service import Service, log
from bridge.worker.store import Store

_CHORES_S = 1.0
# While clients are busy the rings are drained on a timer, so that they need not ring for each note.
_BUSY_TICK_S = 0.005
_BUSY_FOR_S = 0.05
_MAX_FRAMES = 8
_NO_PIECE = memoryview(b"")
_MORE, _NOBLOCK = int(zmq.SNDMORE), int(zmq.NOBLOCK)


def run(
    endpoint: Endpoint,
    settings: Settings,
    on_ready: Callable[[int], None],
    owner_pid: int | None = None,
) -> None:
    """Serve until stopped. `on_ready` gets the capacity, once clients can connect."""
    os.umask(0o077)
    with suppress(ValueError, OSError):  # each client takes a few descriptors
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with ExitStack() as stack:
        stack.enter_context(claim(endpoint))
        host = HostMemory()
        capacity = settings.capacity or host.limit() // 2
        try:
            store = Store(
                capacity,
                settings.orphan_ttl_s,
                host.headroom,
                device_capacity=settings.device_capacity,
            )
            loop = _Loop(stack, endpoint, settings, store, owner_pid)
        except (OSError, zmq.ZMQError) as error:
            raise WorkerUnavailable(
                f"cannot serve at {endpoint.url} with a capacity of {short_size(capacity)}: {error}"
            ) from None
        on_ready(capacity)
        try:
            loop.run()
        except Exception:
            log.exception("the worker failed")  # now, while the endpoint and its log are ours
            raise SystemExit(1) from None


class _Loop:
    def __init__(
        self,
        stack: ExitStack,
        endpoint: Endpoint,
        settings: Settings,
        store: Store,
        owner_pid: int | None,
    ) -> None:
        self._store = store
        self._owner_pid = owner_pid
        self._idle_exit_s = settings.idle_exit_s
        self._last_wanted = time.monotonic()

        context = stack.enter_context(zmq.Context())
        context.setsockopt(zmq.LINGER, 200)
        self._events = stack.enter_context(context.socket(zmq.XPUB))
        self._events.setsockopt(zmq.SNDHWM, QUEUED_EVENTS)
        self._events.setsockopt(zmq.MAXMSGSIZE, 1024)
        self._router = stack.enter_context(context.socket(zmq.ROUTER))
        self._router.setsockopt(zmq.MAXMSGSIZE, max(settings.max_frame_bytes, MAX_HEADER_BYTES))
        self._router.setsockopt(zmq.BACKLOG, socket.SOMAXCONN)

        telemetry = f"ipc://{endpoint.telemetry_path}"
        self._publisher = Publisher(self._events, store.ids, store.keeper.want_marks)
        self._service = Service(settings, store, self._publisher, telemetry, self._send)

        self._selector = stack.enter_context(selectors.DefaultSelector())
        self._selector.register(self._router.fileno(), selectors.EVENT_READ)
        self._selector.register(self._events.fileno(), selectors.EVENT_READ, self._subscribe)
        link_events = stack.enter_context(context.socket(zmq.PAIR))
        self._links = Links(self._router, link_events, self._lose_link)
        stack.callback(self._router.disable_monitor)
        self._selector.register(link_events.fileno(), selectors.EVENT_READ, self._links.follow)
        segments = [store.keeper.control_fd, store.keeper.arena_fd]
        listener = AttachListener(endpoint.attach_path, self._selector, self._service, segments)
        stack.callback(listener.close)
        self._catch_signals(stack)
        self._links.follow()  # its descriptor signals only once it has been found empty
        self._events.bind(telemetry)
        self._router.bind(endpoint.url)  # last: clients take it to mean that all is ready

    def _catch_signals(self, stack: ExitStack) -> None:
        reader, writer = (stack.enter_context(end) for end in socket.socketpair())
        writer.setblocking(False)
        self._selector.register(reader, selectors.EVENT_READ, lambda: reader.recv(64))
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))

        def stop(*_: object) -> None:
            self._service.stopping = True

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, stop)
        # A mask is inherited from whichever thread started us.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, (signal.SIGINT, signal.SIGTERM))

    def run(self) -> None:
        service, keeper = self._service, self._store.keeper
        busy_until = next_chores = 0.0
        while not service.stopping:
            now = time.monotonic()
            if service.settle(now):
                busy_until = now + _BUSY_FOR_S
            if now >= next_chores:
                next_chores = now + self._chores(now)
            due = min(next_chores, service.next_due(now))
            ticking = now < busy_until and not (service.backlog.for_room or service.backlog.on_gpu)
            if ticking:
                due = min(due, now + _BUSY_TICK_S)
            elif not keeper.doze():
                due = now
            if self._serve(now, due, ticking):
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
        while has_message(self._events):
            self._subscribe()
        served = False
        while True:
            pending = has_message(self._router)
            for key, _ in self._selector.select(0 if pending else due - now):
                if key.data:
                    key.data()
                    whole_tick = False
                else:
                    pending = True
            now = time.monotonic()
            # Requests come last, so that one sent after a death sees its effect.
            served |= pending and self._receive(now)
            waits = backlog.for_room or backlog.on_gpu or (served and backlog.asleep)
            if not whole_tick or now >= due or waits or service.stopping:
                return served

    def _lose_link(self, link: int) -> None:
        self._service.lose_link(link, time.monotonic())

    def _subscribe(self) -> None:
        self._service.settle(time.monotonic())  # what came before is not the subscriber's business
        self._publisher.accept_subscriptions()

    def _chores(self, now: float) -> float:
        """Returns the time until the next round."""
        self._service.tidy(now)
        self._publisher.send_position()
        if self._owner_pid is not None and os.getppid() != self._owner_pid:
            self._owner_pid = None
            if self._idle_exit_s is None:
                self._idle_exit_s = IDLE_EXIT_S
        if not self._service.is_idle():
            self._last_wanted = now
        elif self._idle_exit_s is not None and now - self._last_wanted > self._idle_exit_s:
            self._service.stopping = True
            return 0
        return _BUSY_FOR_S if self._store.trim(now) else _CHORES_S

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
        header = frames[0].bytes
        if len(frames) > 2 or count > _MAX_FRAMES:
            error = BadRequest("a message is one request frame and at most one piece of data")
            self._send(route, codec.encode_error(codec.request_id(header), error), None)
        else:
            self._links.follow()
            link, piece = (
                self._links.link_of(frames[0]),
                frames[1].buffer if frames[1:] else _NO_PIECE,
            )
            self._service.receive(route, header, piece, link, now)
            self._links.recheck(link)
        return True

    def _send(self, route: Route, reply: bytes, piece: Region | None) -> None:
        send = self._router.send
        for frame in route:
            send(frame, _MORE)
        if piece is None:
            send(reply)
        else:
            send(reply, _MORE)
            send(memoryview(piece))
