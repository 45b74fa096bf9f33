"""The scheduler's record of which hosts have each value, and its choice of where to fetch from.

It imports nothing of Bridge and is pickled by value, so a scheduler need not have Bridge installed.
"""

import asyncio
import math
import os
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import distributed

FAN_OUT = 2  # how many times a host sends a value, while there is any other way
DROP = "bridge-drop"  # the message that tells a worker to let go of a named value
_NAMED = "named-"  # begins such a value's key
_REMEMBER_S = 2.0

Place = tuple[str, str, str]  # the fields of a `Source`, which begin with a host's URL and an id


class Question(NamedTuple):
    """A process's request for the next step towards a value."""

    ticket: str  # new for each question
    worker: str
    host: str
    known: tuple[Place, ...]  # where its `Shared` says that the value is
    skip: tuple[str, ...]  # hosts and handles that have failed it
    may_build: bool
    age_s: float  # of its search
    lease_s: float  # how long a fetch counts as under way with no word from its process
    most_silent_s: float  # after which a host counts as lost


class Answer(NamedTuple):
    action: str  # "copy", "build", "wait" or "none"
    place: Place | None = None
    silent_s: float = 0  # how long others have waited for that place's host
    lost: tuple[str, ...] = ()  # hosts that others have waited for in vain


@dataclass
class _Job:
    worker: str
    host: str
    source: str | None  # None for a build, which lasts as long as its Dask worker
    heard_at: float


@dataclass
class Replicas:
    """One value's. It does no I/O."""

    holders: dict[str, dict[str, Place]] = field(default_factory=dict)  # by host, then by worker
    jobs: dict[str, _Job] = field(default_factory=dict)  # by ticket
    sent: Counter[str] = field(default_factory=Counter)
    silences: dict[str, tuple[float, float]] = field(default_factory=dict)  # each host's latest

    def choose(self, question: Question, now: float) -> Answer:
        host, skip = question.host, set(question.skip)
        if here := self._place_on(host, question.known, skip):
            return Answer("copy", here)
        began = now - question.age_s
        silent = {url: end - max(start, began) for url, (start, end) in self.silences.items()}
        lost = tuple(url for url, silent_s in silent.items() if silent_s > question.most_silent_s)
        running = [
            job
            for job in self.jobs.values()
            if job.source is None
            or (now - job.heard_at < question.lease_s and job.source not in lost)
        ]
        if any(job.host == host or job.source is None for job in running):
            return Answer("wait")
        hosts = {*self.holders, *(place[0] for place in question.known)} - skip - set(lost)
        for url in sorted(hosts, key=self.sent.__getitem__):
            if running and self.sent[url] >= FAN_OUT:
                break
            if place := self._place_on(url, question.known, skip):
                self.sent[url] += 1
                self.jobs[question.ticket] = _Job(question.worker, host, url, now)
                return Answer("copy", place, max(silent.get(url, 0), 0))
        if running:
            return Answer("wait")
        if question.may_build:
            self.jobs[question.ticket] = _Job(question.worker, host, None, now)
        return Answer("build" if question.may_build else "none", lost=lost)

    def _place_on(self, url: str, known: tuple[Place, ...], skip: set[str]) -> Place | None:
        places = (*self.holders.get(url, {}).values(), *known)
        return next((place for place in places if place[0] == url and place[1] not in skip), None)

    def add(self, worker: str, place: Place) -> None:
        self.holders.setdefault(place[0], {})[worker] = place

    def remove(self, worker: str, ref_id: str | None = None) -> None:
        """That handle of the worker's, or else any."""
        for url, places in list(self.holders.items()):
            if worker in places and ref_id in (None, places[worker][1]):
                del places[worker]
            if not places:
                del self.holders[url]

    def end(self, ticket: str, silent_s: float, now: float) -> None:
        """`silent_s` is how long the job had heard nothing from its source, if it gave up."""
        if (job := self.jobs.pop(ticket, None)) and job.source and silent_s:
            start, end = self.silences.get(job.source, (now, -math.inf))
            is_same = now - 2 * silent_s < end
            self.silences[job.source] = min(now - silent_s, start if is_same else now), now


class Directory(distributed.SchedulerPlugin):
    name = "bridge-directory"

    async def start(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self.values: dict[str, Replicas] = {}
        self._names: dict[str, tuple[Any, str]] = {}  # each one's version and key
        self._users: dict[str, set[str]] = {}  # the workers that have asked for each of those keys
        self._changes: dict[str, asyncio.Event] = {}  # of the values that somebody waits for
        scheduler.handlers.update(
            bridge_locate=self._locate,
            bridge_holders=self._holders,
            bridge_key=self._key,
            bridge_close=self._close,
        )
        scheduler.stream_handlers.update(
            bridge_have=self._have,
            bridge_release=self._release,
            bridge_renew=self._renew,
            bridge_end=self._end,
        )

    def remove_worker(self, scheduler: Any, worker: str, **_: Any) -> None:
        for users in self._users.values():
            users.discard(worker)
        for key, replicas in list(self.values.items()):
            replicas.remove(worker)
            replicas.jobs = {t: job for t, job in replicas.jobs.items() if job.worker != worker}
            self._changed(key)

    async def _locate(self, key: str, question: tuple[Any, ...], wait_s: float) -> tuple[Any, ...]:
        asked, answer = Question(*question), Answer("wait")
        with suppress(TimeoutError):
            async with asyncio.timeout(wait_s):
                while asked.worker in self._scheduler.workers:
                    replicas = self.values.setdefault(key, Replicas())
                    if (answer := replicas.choose(asked, time.monotonic())).action != "wait":
                        self._forget_if_unused(key)
                        return tuple(answer)
                    await self._changes.setdefault(key, asyncio.Event()).wait()
                return tuple(Answer("none"))
        return tuple(answer)

    def _holders(self, key: str) -> list[Place]:
        hosts = self.values.get(key, Replicas()).holders.values()
        return [place for places in hosts for place in places.values()]

    def _key(self, name: str, version: Any, worker: str) -> str:
        """As with `Client.get_or_put`, a caller that names no version takes any."""
        if name not in self._names or version not in (None, self._names[name][0]):
            self._close(name)
            self._names[name] = version, _NAMED + os.urandom(16).hex()
        self._users.setdefault(key := self._names[name][1], set()).add(worker)
        return key

    def _close(self, name: str) -> None:
        if old := self._names.pop(name, None):
            for worker in self._users.pop(old[1]) & self._scheduler.workers.keys():
                self._scheduler.worker_send(worker, {"op": DROP, "key": old[1]})

    def _have(self, worker: str, key: str, place: Place) -> None:
        if worker not in self._scheduler.workers:
            return
        self.values.setdefault(key, Replicas()).add(worker, place)
        if key.startswith(_NAMED) and key not in self._users:  # it was closed on its way
            self._scheduler.worker_send(worker, {"op": DROP, "key": key})
        self._changed(key)

    def _release(self, worker: str, key: str, ref_id: str) -> None:
        if replicas := self.values.get(key):
            replicas.remove(worker, ref_id)
            self._forget_if_unused(key)

    def _renew(self, worker: str, jobs: list[tuple[str, str]]) -> None:
        for ticket, key in jobs:
            if job := self.values.get(key, Replicas()).jobs.get(ticket):
                job.heard_at = time.monotonic()

    def _end(self, worker: str, key: str, ticket: str, silent_s: float) -> None:
        if replicas := self.values.get(key):
            replicas.end(ticket, silent_s, time.monotonic())
            self._changed(key)

    def _changed(self, key: str) -> None:
        if change := self._changes.pop(key, None):
            change.set()
        self._forget_if_unused(key)

    def _forget_if_unused(self, key: str) -> None:
        replicas = self.values[key]
        if replicas.holders or replicas.jobs:
            return
        if replicas.silences:  # those who are between two questions have yet to hear of them
            asyncio.get_running_loop().call_later(_REMEMBER_S, self._forget_silences, key)
        else:
            del self.values[key]

    def _forget_silences(self, key: str) -> None:
        if (replicas := self.values.get(key)) and not (replicas.holders or replicas.jobs):
            del self.values[key]
