"""Finds the version of a built value that a task may use, or else has one task build it.

Each version is one of Dask's keys, so Dask moves and spills it, and knows when it is lost.
"""

import logging
import math
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from bridge.client.builds import private, reasons, running
from bridge.client.builds.finding import MISSING, pass_on_inputs
from bridge.client.builds.recipe import Recipe, check_build
from bridge.common import config
from bridge.common.display import printable
from bridge.errors import MissingFramework, UnsupportedType, WaitTimeout
from bridge.integrations.dask.flat import Flat
from bridge.integrations.dask.member import Member
from bridge.integrations.dask.on_scheduler.spreading import BUILT_PREFIX
from bridge.integrations.dask.shared import Shared, new_key
from bridge.wire.descriptor import encode
from bridge.wire.manifest import Manifest

log = logging.getLogger("bridge")

_RENEWALS = 4  # in each `unused_ttl_s`, for a version that is in use


class _Version(msgspec.Struct, frozen=True):
    key: str  # Dask's
    host_id: str  # its builder's
    option: str | int | None  # the `version` that it was built with
    manifest: Manifest


_decode_version = msgspec.msgpack.Decoder(_Version).decode

# What each worker has used, by name and then by key, with the time that it last told the scheduler
_Used = dict[str, tuple[_Version, float]]
_used: weakref.WeakKeyDictionary[Member, dict[str, _Used]] = weakref.WeakKeyDictionary()


def get_or_build(member: Member, name: str, recipe: Recipe, framework: Any, limit_s: float) -> Any:
    """`limit_s` is for waiting while others build."""
    check_build(recipe.build)
    call = _Call(member, name, recipe, framework, limit_s)
    value = call.find_at_hand()
    if value is MISSING and not config.load("client", {}).reuse:
        return call.build_unstored()
    while value is MISSING:
        value = call.fetch_or_build()
    return value


def release_all(worker: Any) -> None:
    """On the loop of a worker that leaves. Dask would report the last replica as lost data."""
    keys = [key for key in worker.data if str(key).startswith(BUILT_PREFIX)]
    worker.stream_handlers["remove-replicas"](keys=keys, stimulus_id=f"bridge-leaves-{time.time()}")


class _Call:
    def __init__(
        self, member: Member, name: str, recipe: Recipe, framework: Any, limit_s: float
    ) -> None:
        self._member = member
        self._name = name
        self._recipe = recipe
        self._framework = framework
        self._limit_s = limit_s
        self._deadline = time.monotonic() + limit_s
        self._used = _used.setdefault(member, {}).setdefault(name, {})
        self._unreachable: set[str] = set()

    def find_at_hand(self) -> Any:
        """A hit that asks nothing of the scheduler."""
        renewal_s = (self._member.unused_ttl_s or math.inf) / _RENEWALS
        for version, told_at in [*self._used.values()]:
            is_fresh = time.monotonic() - told_at < renewal_s
            if is_fresh and self._recipe.would_make(version.manifest):
                value = self._open(version)
                if value is not MISSING:
                    return value
        return MISSING

    def fetch_or_build(self) -> Any:
        """`MISSING` if it has to be called again. Nobody fetches during a turn."""
        before = self._versions()
        if version := self._choose(before):
            return self._fetch(version)
        with self._turn(f"host {self._member.host.id}"):
            with self._turn("cluster"):
                versions = self._versions()
                if self._choose(versions):
                    return MISSING
                if not any(self._is_other_hosts_own(own) for own in versions if own not in before):
                    return self._build(versions)
            return self._build(versions)

    def build_unstored(self) -> Any:
        log.info("Building %s: reuse is switched off", printable(self._name))
        return self._member.host.put(new_key(), self._recipe.build()).get(self._framework)

    def _is_other_hosts_own(self, version: _Version) -> bool:
        """For one that is new, and of no use here. Then the hosts need not wait for each other."""
        is_same_build = version.manifest.fingerprint == self._recipe.snapshot.fingerprint
        return is_same_build and version.host_id != self._member.host.id

    def _versions(self) -> list[_Version]:
        """It first drops those that nobody can use again."""
        listed = [*map(_decode_version, self._member.ask("bridge_versions", name=self._name))]
        outdated = [version for version in listed if self._is_outdated(version)]
        self._drop(outdated)
        for key in self._used.keys() - {version.key for version in listed}:
            self._used.pop(key, None)
        return listed

    def _is_outdated(self, version: _Version) -> bool:
        """A file that differs here may be as it was on the builder's host."""
        has_held_here = version.host_id == self._member.host.id or version.key in self._used
        return has_held_here and reasons.is_superseded(self._recipe, version.manifest)

    def _drop(self, versions: list[_Version]) -> None:
        if versions:
            keys = [version.key for version in versions]
            self._member.ask("bridge_close", name=self._name, keys=keys)

    def _choose(self, versions: list[_Version]) -> _Version | None:
        reachable = (version for version in versions if version.key not in self._unreachable)
        return next((own for own in reachable if self._recipe.would_make(own.manifest)), None)

    def _fetch(self, version: _Version) -> Any:
        worker = self._member.worker.contact_address
        self._member.ask("bridge_use", name=self._name, key=version.key, worker=worker)
        self._used[version.key] = version, time.monotonic()
        value = self._open(version)
        if value is MISSING:
            self._unreachable.add(version.key)
        return value

    def _open(self, version: _Version) -> Any:
        shared = self._member.on_loop(self._member.worker.data.get, version.key)
        if shared is None:
            return MISSING
        try:
            value = shared.get(framework=self._framework)
        except MissingFramework:
            raise
        except UnsupportedType as error:  # as when its class has gone
            self._recipe.broken[version.key] = error.with_traceback(None)
            self._drop([version])
            return MISSING
        pass_on_inputs(self._recipe, version.manifest)
        return value

    @contextmanager
    def _turn(self, scope: str) -> Iterator[None]:
        lease_id = new_key()
        left_s = max(self._deadline - time.monotonic(), 0)
        try:
            is_granted = self._member.ask(
                "bridge_take_turn",
                name=f"bridge {self._name} {self._recipe.snapshot.fingerprint.hex()} {scope}",
                worker=self._member.worker.contact_address,
                lease_id=lease_id,
                timeout_s=None if math.isinf(left_s) else left_s,
            )
            if not is_granted:
                raise WaitTimeout(
                    f"waited {self._limit_s:g} s for another task to build {self._name!r}"
                )
            yield
        finally:
            self._member.ask("bridge_end_turn", lease_id=lease_id)

    def _build(self, others: list[_Version]) -> Any:
        reason = reasons.why(self._recipe, [version.manifest for version in others], None)
        log.info("Building %s: %s", printable(self._name), printable(reason))
        result = running.run(self._recipe, self._name)
        key = new_key()
        held = self._member.host.put(key, result.holder[0])
        private.give_back(result.holder, held.layout.size_bytes)
        shared = Shared(key, held)
        if result.may_be_stored:
            option = self._recipe.rules.version
            has_no_room = isinstance(held, Flat)
            self._drop([own for own in others if has_no_room or own.option != option])
            host_id = self._member.host.id
            self._keep(_Version(BUILT_PREFIX + key, host_id, option, result.manifest), shared)
        return shared.get(framework=self._framework)

    def _keep(self, version: _Version, shared: Shared) -> None:
        member = self._member
        stored = member.on_loop(member.worker.update_data, {version.key: shared})
        member.ask(
            "bridge_keep",
            name=self._name,
            key=version.key,
            worker=member.worker.contact_address,
            size_bytes=stored["nbytes"][version.key],
            description=encode(version),
            unused_ttl_s=member.unused_ttl_s,
        )
        self._used[version.key] = version, time.monotonic()
