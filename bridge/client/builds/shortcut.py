"""The commonest hit, which is all that a loop should pay for.

It makes no shelf, recipe or snapshot. Whatever it does not give, `reuse.get_or_build` decides.
"""

from typing import Any

from bridge.client.builds.finding import MISSING
from bridge.client.builds.recipe import is_current
from bridge.client.builds.rules import PLAIN_RULES, Rules
from bridge.client.builds.shelf import Opened
from bridge.client.decoder import NeedsRequests
from bridge.dependencies.glance import fingerprint_of
from bridge.dependencies.recording import enclosing
from bridge.errors import BadRequest, HandleNotFound, StorageError, UnsupportedType
from bridge.wire.descriptor import decode_details


def find_first(opened: Opened, key: bytes | str, function: Any, rules: Rules) -> Any:
    """What an encoded key or a name has, if the function would make that. Otherwise `MISSING`."""
    connection, cache, decoder = opened
    session = connection.context.session
    if session is None or not connection.reuses_builds or enclosing():
        return MISSING
    if rules is not PLAIN_RULES and (rules.probes or rules.persist or rules.ttl_s is not None):
        return MISSING
    fingerprint = fingerprint_of(function, rules.ignore, rules.options)
    if fingerprint is None:
        return MISSING
    try:
        return session.import_built(cache, key, fingerprint, _holds, decoder, MISSING)
    except (BadRequest, HandleNotFound, NeedsRequests, StorageError, UnsupportedType):
        return MISSING


def _holds(details: bytes) -> bool:
    manifest = decode_details(details).built
    return manifest is not None and is_current(manifest, PLAIN_RULES, None)
