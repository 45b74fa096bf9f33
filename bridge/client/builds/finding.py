"""Finds the version that a call may use, and opens it. An attached client needs no request."""

import time
from functools import partial
from typing import Any

from bridge._native import Session, trim_heap
from bridge.client.builds.recipe import Recipe
from bridge.client.builds.shelf import Opened, Shelf, Version
from bridge.client.decoder import NeedsRequests
from bridge.codecs import registry
from bridge.dependencies.recording import enclosing
from bridge.errors import (
    BadRequest,
    HandleNotFound,
    MissingFramework,
    StorageError,
    UnsupportedType,
)
from bridge.wire import messages as m
from bridge.wire.descriptor import Details, decode_details
from bridge.wire.export_options import make_options
from bridge.wire.manifest import Manifest

MISSING: Any = object()

_SLOW_OPENING_S = 0.05  # it has parsed something large, such as a tokenizer, and freed the pieces

_encode_shared = partial(registry.encode_sharing, True, False)

Choice = tuple[Version, Details, bool]  # and whether it is in front


def find(shelf: Shelf, recipe: Recipe, opened: Opened, choice: Choice | None = None) -> Any:
    """The value, or `MISSING`. A version that does not open is noted in the recipe."""
    vanished = ""
    while choice := choice or choose(shelf, recipe, opened):
        ref_id = choice[0][0]
        try:
            return _open(shelf, recipe, opened, choice)
        except HandleNotFound as error:  # as a rule, it has just been moved, replaced or evicted
            if ref_id == vanished:
                recipe.broken[ref_id] = error.with_traceback(None)
            vanished = ref_id
        except MissingFramework:
            raise
        except (StorageError, UnsupportedType, BadRequest) as error:
            recipe.broken[ref_id] = error.with_traceback(None)
        choice = None
    return MISSING


def choose(shelf: Shelf, recipe: Recipe, opened: Opened) -> Choice | None:
    connection, cache, _ = opened
    session = connection.context.session
    if session is None:
        return choose_among(shelf, recipe, *shelf.ask(connection, cache))
    first = shelf.first(session, cache)
    if first and (details := _if_usable(shelf, recipe, first)):
        return first, details, True
    return choose_among(shelf, recipe, None, shelf.rest(session, cache))


def choose_among(
    shelf: Shelf, recipe: Recipe, front: Version | None, behind: list[Version]
) -> Choice | None:
    for version in filter(None, (front, *behind)):
        if details := _if_usable(shelf, recipe, version):
            return version, details, version is front or not shelf.has_front
    return None


def _if_usable(shelf: Shelf, recipe: Recipe, version: Version) -> Details | None:
    if version[0] in recipe.broken:
        return None
    details = decode_details(version[1])
    if details.built is not None:
        return details if recipe.would_make(details.built) else None
    return details if accepts_published(shelf, recipe, details) else None


def accepts_published(shelf: Shelf, recipe: Recipe, details: Details) -> bool:
    if shelf.home.is_memoized:
        return False
    return shelf.name is None or recipe.rules.metadata.items() <= details.metadata.items()


def _open(shelf: Shelf, recipe: Recipe, opened: Opened, choice: Choice) -> Any:
    connection, cache, decoder = opened
    (ref_id, _, is_persisted), details, is_front = choice
    session = connection.context.session
    started = time.monotonic()
    must_move = not is_front or (recipe.rules.persist and not is_persisted)
    if session and not must_move:
        value = _load_hit(opened, session, ref_id)
    else:
        if must_move and details.built is None:
            ref_id = _persist_published(shelf, opened, ref_id, details)
        else:
            request = m.Use(shelf.address(cache), ref_id, bool(must_move), recipe.rules.persist)
            ref_id = _use(shelf, opened, request)
        value = connection.backend.load(ref_id, False, decoder)
    if time.monotonic() - started > _SLOW_OPENING_S:
        trim_heap()
    if details.built is not None and enclosing():
        pass_on_inputs(recipe, details.built)
    return value


def _load_hit(opened: Opened, session: Session, ref_id: str) -> Any:
    """It counts the hit, and never waits for the worker to take its event."""
    connection, cache, decoder = opened
    try:
        return session.import_hit(cache, ref_id, decoder)
    except NeedsRequests:
        return connection.backend.load(ref_id, False, decoder)


def _use(shelf: Shelf, opened: Opened, request: m.Use) -> str:
    """Gives the id that the version has afterwards."""
    used = opened[0].transport.ask(request, m.FoundKey).ref
    if used is None:
        raise HandleNotFound(f"the stored version of {shelf.label!r} has gone")
    return used


def _persist_published(shelf: Shelf, opened: Opened, ref_id: str, details: Details) -> str:
    """What another has put there is persisted as it is."""
    connection = opened[0]
    value = connection.backend.load(ref_id, False, connection.values)
    options = make_options(details.owner, details.metadata, shelf.name, persist=True)
    return str(connection.export(_encode_shared, value, options).ref)


def pass_on_inputs(recipe: Recipe, manifest: Manifest) -> None:
    """The builds that this call is inside depend on whatever its value does."""
    for recording in enclosing():
        recording.adopt(manifest.inputs, recipe.snapshot, recipe.rules.expiry_of(manifest))
        if recipe.rules.probes and not recording.reaches(recipe.function):
            recording.distrust("the `depends_on` of a build inside it")
