"""Tries the hosts that have a value, as the directory suggests them, until one gives it."""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from bridge.errors import (
    HandleNotFound,
    NotAuthorized,
    WaitTimeout,
    WorkerTimeout,
    WorkerUnavailable,
)
from bridge.integrations.dask.cluster import Cluster, Source
from bridge.integrations.dask.directory import Answer, Question, Replicas
from bridge.integrations.dask.directory_link import DirectoryLink
from bridge.wire.transport import LEAST_WAIT_S

T = TypeVar("T")

_SCHEDULER = "scheduler"


class Attempt(NamedTuple):
    source: Source
    patience_s: float
    on_progress: Callable[[], None]


class Search:
    """With no `link`, it knows only the sources that it is given."""

    def __init__(
        self,
        cluster: Cluster,
        key: str,
        known: tuple[Source, ...],
        host: str = "",
        link: DirectoryLink | None = None,
    ) -> None:
        self._cluster, self._key, self._known, self._host = cluster, key, known, host
        self._link = link if link and link.can_wait else None
        self._began = self._heard_at = time.monotonic()
        self._silent_s = 0.0  # spent on attempts that heard nothing, since any data last came
        self._causes: dict[str, str] = {}  # by host or handle
        self._lost: set[str] = set()
        self._postponed: set[str] = set()  # silent hosts, which get another try after the others

    def run(
        self,
        read: Callable[[Attempt], T],
        build: Callable[[], T] | None = None,
        limit_s: float = math.inf,
    ) -> T:
        """`build` is called if no host can give it. `limit_s` bounds the wait for others."""
        while True:
            if self._left_s < LEAST_WAIT_S:
                if build is None or _SCHEDULER in self._causes:
                    raise self._error()
                self._lost |= self._postponed
                self._postponed, self._silent_s = set(), 0
            with self._turn(build is not None) as answer:
                if answer.place:
                    if found := self._try(read, Source(*answer.place), answer.silent_s):
                        return found[0]
                elif answer.action == "build":
                    assert build is not None
                    return build()
                elif answer.action == "none":
                    self._start_over(answer.lost)
                elif (waited_s := time.monotonic() - self._began) > limit_s:
                    raise WaitTimeout(f"waited {waited_s:.1f} s for another task to bring it")

    @property
    def _left_s(self) -> float:
        return self._cluster.silence_limit_s - self._silent_s

    @contextmanager
    def _turn(self, can_build: bool) -> Iterator[Answer]:
        link, cluster, started = self._link, self._cluster, time.monotonic()
        question = Question(
            os.urandom(8).hex(),
            link.address if link else "",
            self._host,
            tuple((*source,) for source in self._known),
            (*self._lost, *self._postponed),
            can_build and not self._postponed,
            started - self._began,
            cluster.patience_s,
            cluster.silence_limit_s - LEAST_WAIT_S,
        )
        if link is None:
            yield Replicas().choose(question, started)
        elif answer := link.ask(self._key, question, min(cluster.patience_s, self._left_s)):
            self._causes.pop(_SCHEDULER, None)
            try:
                yield answer
            finally:
                is_silent = answer.place and answer.place[0] in self._postponed
                silent_s = time.monotonic() - self._heard_at if is_silent else 0
                link.end(question.ticket, silent_s, answer.action in ("copy", "build"))
        else:
            self._causes[_SCHEDULER] = "the scheduler did not answer"
            self._silent_s += max(time.monotonic() - started, LEAST_WAIT_S / 2)
            self._link = link if can_build else None
            yield Answer("wait")

    def _try(
        self, read: Callable[[Attempt], T], source: Source, others_waited_s: float
    ) -> tuple[T] | None:
        url, cluster = source.url, self._cluster
        if url in self._causes:  # a busy Dask worker is silent, where its host's bridge is not
            source = source._replace(plain_url="")
        left_s = min(self._left_s, cluster.silence_limit_s - others_waited_s)
        self._heard_at = time.monotonic()
        try:
            return (read(Attempt(source, min(cluster.patience_s, left_s), self._hear)),)
        except HandleNotFound:
            self._lost.add(source.ref_id)
            self._causes[source.ref_id] = f"the bridge at {url} has released it"
        except (WorkerUnavailable, NotAuthorized) as error:
            if url == self._host:
                raise
            self._causes[url] = str(error)
            self._silent_s += time.monotonic() - self._heard_at
            if isinstance(error, WorkerTimeout):
                self._postponed.add(url)
            elif not source.plain_url:
                self._lost.add(url)
        return None

    def _hear(self) -> None:
        self._heard_at, self._silent_s = time.monotonic(), 0

    def _start_over(self, lost: tuple[str, ...]) -> None:
        for url in lost:
            self._causes.setdefault(url, f"the bridge at {url} did not answer other tasks")
        self._lost.update(lost)
        if not self._postponed:
            raise self._error()
        self._postponed.clear()

    def _error(self) -> WorkerUnavailable:
        causes = "; ".join(dict.fromkeys(self._causes.values())) or "no host has it"
        return WorkerUnavailable(
            f"a shared value is lost with the hosts that held it ({causes}); keep its future for "
            "as long as it is used, and compute or broadcast it again"
        )
