"""Reads each source on a thread of its own, and puts whole snapshots together."""

import math
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

from bridge.common.endpoint import Address
from bridge.monitor.host import HostSource
from bridge.monitor.model import Device, Snapshot, Use
from bridge.monitor.probes.base import Absent, Probe, cause_of
from bridge.monitor.worker import WorkerSource

ONCE_GAP_S = 0.5
_ONCE_PATIENCE_S = 3.0
_FRESH_ROUNDS = 3  # after which a slow source's last reading is no longer shown


class _Poller:
    """A daemon thread, since a driver call may never return."""

    def __init__(self, name: str, open_source: Callable[[], Probe | WorkerSource]) -> None:
        self.latest: tuple[float, Any, str] = (-math.inf, None, "")  # when, what, or why not
        self.is_absent = False
        self.answered = threading.Event()
        self._asked = threading.Event()
        self._closed = False
        self._source: Probe | WorkerSource | None = None
        threading.Thread(target=self._run, args=[open_source], name=name, daemon=True).start()

    def ask(self) -> None:
        if self.answered.is_set() and not self.is_absent:
            self.answered.clear()
            self._asked.set()

    def _run(self, open_source: Callable[[], Probe | WorkerSource]) -> None:
        source = None
        try:
            self._source = source = open_source()
        except Absent:
            pass
        except Exception as error:
            self.latest = time.monotonic(), None, cause_of(error)
        while source and not self._closed:
            try:
                value, problem = source.read(), getattr(source, "problem", "")
            except Exception as error:
                value, problem = None, cause_of(error)
            self.latest = time.monotonic(), value, problem
            self.answered.set()
            self._asked.wait()
            self._asked.clear()
        self.is_absent = True
        self.answered.set()
        if source:
            source.close()

    def close(self) -> None:
        self._closed = True
        self._asked.set()
        if self._source:
            self._source.close()


class Sampler:
    def __init__(
        self, address: Address, interval_s: float, probes: Mapping[str, Callable[[float], Probe]]
    ) -> None:
        self.interval_s = interval_s
        self._host = HostSource()
        self._pollers = {"bridge": _Poller("bridge", lambda: WorkerSource(address, interval_s))}
        for name, open_probe in probes.items():
            self._pollers[name] = _Poller(name, partial(open_probe, interval_s))
        self._seen: dict[str, Device] = {}  # with no readings, for the rounds that miss them
        self._rounds = 0

    def sample(self, patience_s: float) -> Snapshot:
        """One round. A source that takes longer than `patience_s` is left to a later one."""
        started = time.monotonic()
        for poller in self._pollers.values() if self._rounds else ():
            poller.ask()
        self._rounds += 1
        for poller in self._pollers.values():
            poller.answered.wait(max(started + patience_s - time.monotonic(), 0))
        values, problems = {}, {}
        for name, poller in self._pollers.items():
            when, value, problem = poller.latest
            if started - when > _FRESH_ROUNDS * self.interval_s and not poller.is_absent:
                value, problem = None, "no answer yet"
            values[name] = value
            if problem:
                problems[name] = problem
        worker, devices, uses = values.pop("bridge"), dict[str, Device](), list[Use]()
        for device, own_uses in (reading for found in values.values() for reading in found or ()):
            devices[device.id] = device
            self._seen[device.id] = Device(device.id, device.name)
            uses += own_uses
        processes = self._host.processes(uses, worker)
        shown = list((self._seen | devices).values())
        return Snapshot(time.time(), self._host.host(), worker, shown, processes, problems)

    def once(self) -> Snapshot:
        """Rates and busy times need two readings."""
        self.sample(_ONCE_PATIENCE_S)
        time.sleep(ONCE_GAP_S)
        return self.sample(_ONCE_PATIENCE_S)

    def follow(self, publish: Callable[[Snapshot], object], stop: threading.Event) -> None:
        while not stop.is_set():
            started = time.monotonic()
            publish(self.sample(min(self.interval_s / 2, 0.5)))
            stop.wait(started + self.interval_s - time.monotonic())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for poller in self._pollers.values():
            poller.close()
