"""Runs a build in its caller's turn, and stores the value with all that it depended on."""

import logging
import time
from typing import Any

from bridge._native import Progress
from bridge.client.builds import finding, private, reasons, running
from bridge.client.builds.recipe import Recipe
from bridge.client.builds.shelf import Shelf, Version
from bridge.client.builds.turns import Turn
from bridge.client.connection import Connection
from bridge.common import cooperative
from bridge.common.display import printable
from bridge.common.waiting import DEFAULT
from bridge.common.warning import warn
from bridge.errors import CapacityExceeded, HandleNotFound, StorageError, TooLarge
from bridge.tensors.context import Context
from bridge.tensors.payload import Payload
from bridge.wire import messages as m
from bridge.wire.descriptor import decode_details
from bridge.wire.export_options import make_options
from bridge.wire.limits import MAX_ERROR_CHARACTERS
from bridge.wire.manifest import Manifest

log = logging.getLogger("bridge")


class Unshareable(Exception):
    """A home's `encode` raises it for a value that is to stay the caller's own, as it is."""


def run_unstored(shelf: Shelf, recipe: Recipe, reason: str) -> Any:
    log.info("Building %s: %s", printable(shelf.label), reason)
    return _unstored(shelf, cooperative.run_build(recipe.build))


def _unstored(shelf: Shelf, value: Any) -> Any:
    try:
        return private.as_if_stored(value, shelf.home)
    except Unshareable:
        return value


class Making:
    def __init__(self, shelf: Shelf, recipe: Recipe, turn: Turn, versions: list[Version]) -> None:
        """`versions` are those on the shelf, none of which the recipe can use."""
        self._shelf = shelf
        self._recipe = recipe
        self._turn = turn
        self._versions = {ref_id: decode_details(details) for ref_id, details, _ in versions}
        self._replaces = [ref_id for ref_id in self._versions if self._is_replaced(ref_id)]
        self._reason = self._explain()
        self._own_copy: list[Any] = []
        self._size_bytes = 0

    def run(self) -> Any:
        """It ends the turn before it gives back the builder's own copy, which can take a while."""
        value = self._build_and_store()
        self._turn.end()
        private.give_back(self._own_copy, self._size_bytes)
        return value

    def _build_and_store(self) -> Any:
        shelf = self._shelf
        log.info("Building %s: %s", printable(shelf.label), self._reason)
        for error in self._recipe.broken.values():
            if isinstance(error, StorageError) or not self._replaces:
                warn(f"{error}. It is built again")
        with self._turn.building():
            result = running.run(self._recipe, shelf.label)
        self._own_copy = result.holder
        self._account = result.account
        (value,) = result.holder
        if not result.may_be_stored:
            self._turn.end()
            return _unstored(shelf, value)
        try:
            return self._store(value, result.manifest)
        except Unshareable:
            return value
        except HandleNotFound:  # it has expired or been evicted already
            pass
        except (CapacityExceeded, TooLarge) as error:
            if self._must_be_stored:
                raise
            if shelf.home.is_memoized:
                cause = "is too large" if isinstance(error, TooLarge) else "found no room"
                log.info("%s is not stored: %s", printable(shelf.label), printable(str(error)))
                warn(f"a result of {shelf.label} {cause} to be stored, so each call builds it")
        self._turn.end()
        return _unstored(shelf, value)

    @property
    def _must_be_stored(self) -> bool:
        """Any other that finds no room is returned all the same."""
        return not self._shelf.home.name or bool(self._recipe.rules.persist)

    def _is_replaced(self, ref_id: str) -> bool:
        details = self._versions[ref_id]
        error = self._recipe.broken.get(ref_id)
        if details.built is not None:
            return error is not None or reasons.is_superseded(self._recipe, details.built)
        # Others may well be able to open what was put under a name, and it may be the only copy.
        return error is None or isinstance(error, StorageError) or self._shelf.name is None

    def _explain(self) -> str:
        stored = [details.built for details in self._versions.values() if details.built]
        if len(stored) < len(self._versions) and not self._recipe.broken:
            return "the value that was put has another `version`"
        reason = reasons.why(self._recipe, stored, self._turn.latest)
        return printable(reason)[:MAX_ERROR_CHARACTERS]

    def _store(self, value: Any, manifest: Manifest) -> Any:
        """Gives the shared copy."""
        shelf, turn = self._shelf, self._turn
        connection, cache, decoder = shelf.home.current()
        ref_id = self._export(connection, value, manifest)
        request = m.Keep(shelf.address(cache), ref_id, manifest, turn.ticket, turn.family)
        request.reason = self._reason
        request.replaces = self._replaces
        request.persist = self._recipe.rules.persist
        try:
            kept = connection.transport.ask(request, m.Kept)
        except BaseException:
            connection.backend.discard(connection.context.ids.parse(ref_id))
            raise
        turn.forget()
        self._warn_of_copies(kept.latest)
        try:
            return connection.backend.load(kept.ref, False, decoder)
        except HandleNotFound:  # another version may have taken the front
            moved = finding.find(shelf, self._recipe, (connection, cache, decoder))
            if moved is finding.MISSING:
                raise
            return moved

    def _export(self, connection: Connection, value: Any, manifest: Manifest) -> str:
        """Gives the id of a transient handle. Only a name is worth waiting for room for."""
        rules = self._recipe.rules
        has_ttl = manifest.expires_at is not None and not rules.persist
        ttl_s = max((manifest.expires_at or 0) - time.time(), 0) if has_ttl else None
        options = make_options(metadata=rules.metadata, ttl_s=ttl_s, transient=True)
        timeout_s = DEFAULT if self._shelf.name is not None else 0
        return connection.export_transient(self._encode, value, options, timeout_s)

    def _encode(self, value: Any, context: Context, progress: Progress) -> Payload:
        home = self._shelf.home
        progress.may_overflow = not self._must_be_stored  # an iterator cannot be read again
        payload = home.encode(value, context, progress)
        self._size_bytes = payload.layout.size_bytes
        home.check_size(payload)
        return payload

    def _warn_of_copies(self, latest: m.LatestBuild | None) -> None:
        names = latest and reasons.values_that_divide(self._account, self._recipe.snapshot, latest)
        if names:
            what = self._shelf.label if self._shelf.name else self._shelf.home.name
            warn(
                f"processes each build their own copy of {what.removeprefix('memoize/')}, only "
                f"because they differ in {names}. If that does not change the value, name it in "
                "`ignore`"
            )
