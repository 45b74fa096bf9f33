"""Runs a build, and records all that its value depends on."""

import math
import time
from typing import Any, NamedTuple

from bridge.client.builds.finding import pass_on_inputs
from bridge.client.builds.reasons import Account
from bridge.client.builds.recipe import Recipe, shown_name_of
from bridge.common import cooperative
from bridge.common.warning import warn
from bridge.dependencies import recording
from bridge.dependencies.changes import Changes
from bridge.wire.manifest import LATEST_TIME, Manifest

# A cache may have millions of small values, so those say less of what they were built from.
_FEW_PARTS, _MANY_PARTS = 64, 2048
_SLOW_BUILD_S = 1.0


class Result(NamedTuple):
    holder: list[Any]  # has the value, so that `private.give_back` can drop the last reference
    manifest: Manifest
    account: Account
    may_be_stored: bool  # False if something else has changed one of its variables meanwhile


def run(recipe: Recipe, label: str) -> Result:
    snapshot = recipe.snapshot
    record = recording.Recording(snapshot, recipe.rules.paths)
    changes = Changes(snapshot)
    started = time.monotonic()
    try:
        with recording.running(record):
            value = cooperative.run_build(recipe.build)
    finally:
        changed = changes.finish()
    duration_s = time.monotonic() - started
    built_at = time.time()
    ttl_s = math.inf if recipe.rules.ttl_s is None else recipe.rules.ttl_s
    expires_at = min(record.expires_at, built_at + ttl_s)
    inputs = record.inputs()
    account = Account.of(snapshot, inputs)
    manifest = Manifest(
        shown_name_of(recipe.function or recipe.build),
        snapshot.fingerprint,
        built_at,
        duration_s,
        expires_at if expires_at < LATEST_TIME else None,
        inputs,
        account.encode(_MANY_PARTS if duration_s > _SLOW_BUILD_S else _FEW_PARTS),
    )
    pass_on_inputs(recipe, manifest)
    if changed:
        warn(f"{label} is not stored, because `{changed[0]}` changed while it was built")
    return Result([value], manifest, account, not changed)
