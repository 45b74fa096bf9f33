"""Gives a value that would be built the same if there is one, and otherwise has it built once."""

from collections.abc import Callable
from typing import Any

from bridge.client.builds import finding, making
from bridge.client.builds.finding import MISSING
from bridge.client.builds.recipe import Recipe
from bridge.client.builds.rules import BUILD_WAIT_S, Rules
from bridge.client.builds.shelf import Home, Opened, Shelf
from bridge.client.builds.shortcut import find_first
from bridge.client.builds.turns import Turn, Wait
from bridge.common.waiting import limit_of
from bridge.common.warning import warn
from bridge.dependencies.hashing import digest_of, text_digest
from bridge.wire import messages as m
from bridge.wire.export_options import check_data_dir, encode_key


def get_or_put(
    home: Home, key: bytes | str, build: Callable[[], Any], rules: Rules, timeout_s: float | None
) -> Any:
    """`key` is a name, or a cache's encoded key."""
    limit_s = timeout_s if timeout_s is BUILD_WAIT_S else limit_of(timeout_s, None)
    value = find_first(home.current(), key, build, rules)
    if value is not MISSING:
        return value
    shelf = Shelf(home, encode_key(key), key) if isinstance(key, str) else Shelf(home, key)
    return get_or_build(shelf, Recipe(build, rules), limit_s)


def get_or_build(shelf: Shelf, recipe: Recipe, limit_s: float) -> Any:
    """`limit_s` is for waiting while others build."""
    opened = shelf.home.current()
    connection = opened[0]
    if recipe.rules.persist:
        check_data_dir(connection.welcome.has_data_dir)
    if not connection.reuses_builds:
        return _build_unshared(shelf, recipe, opened)
    value = finding.find(shelf, recipe, opened)
    if value is not MISSING:
        return value
    wait = Wait(shelf.label, limit_s)
    while value is MISSING:
        value = _wait_or_build(shelf, recipe, wait)
    return value


def _build_unshared(shelf: Shelf, recipe: Recipe, opened: Opened) -> Any:
    if opened[0].welcome.keeps_versions:
        return making.run_unstored(shelf, recipe, "reuse is switched off")
    warn(
        "the worker is of an earlier release, so this process builds its own values: restart it "
        "with `bridge stop` once its clients have ended"
    )
    return making.run_unstored(shelf, recipe, "the worker is of an earlier release")


def _wait_or_build(shelf: Shelf, recipe: Recipe, wait: Wait) -> Any:
    """Nobody opens a value during a turn, so all who have waited for one open it together."""
    opened = shelf.home.current()
    connection, cache, _ = opened
    home = text_digest(shelf.home.name)
    lock = digest_of(home, recipe.snapshot.fingerprint, shelf.key).hex()
    turn = Turn(connection, lock, digest_of(home, shelf.family).hex())
    choice = None
    try:
        if turn.take(wait):
            front, behind = shelf.ask(connection, cache)
            choice = finding.choose_among(shelf, recipe, front, behind)
            if choice is None:
                _count_miss(shelf, opened)
                versions = [*filter(None, [front]), *behind]
                return making.Making(shelf, recipe, turn, versions).run()
    finally:
        turn.end()
    return finding.find(shelf, recipe, opened, choice)


def _count_miss(shelf: Shelf, opened: Opened) -> None:
    connection, cache, _ = opened
    if session := connection.context.session:
        session.count_miss(cache)
    else:
        connection.transport.ask(m.Use(shelf.address(cache)), m.FoundKey)
