"""Says why a value has to be built, by comparing its dependencies with those of earlier builds."""

import os
import re
from collections.abc import Iterable, Sequence

import msgspec

from bridge.client.builds.recipe import Recipe
from bridge.dependencies import files, inputs, paths
from bridge.dependencies.hashing import digest_of, text_digest
from bridge.dependencies.snapshot import Snapshot
from bridge.wire import messages as m
from bridge.wire.manifest import Input, Manifest

_DIGEST_BYTES = 4
_MOST_NAMED = 5
_ORDER = {"option": 0, "code": 1, "value": 2, "variable": 2, "library": 3}
_OF_ONE_PROCESS = re.compile(r"rank|worker|proc|(?<![a-z])pid", re.IGNORECASE)

Key = tuple[str, str]  # a dependency's kind and name


class Account(msgspec.Struct, array_like=True):
    """The `parts` of a manifest. They explain, and never decide whether a value is reused."""

    pid: int = 0
    folder: bytes = b""  # a digest of the working one
    parts: list[tuple[str, str, bytes]] = []
    is_whole: bool = True

    @classmethod
    def of(cls, snapshot: Snapshot, recorded: Sequence[Input] = ()) -> "Account":
        digests: dict[Key, list[bytes]] = {}
        for part in snapshot.all_parts():
            digests.setdefault((part.kind, _encodable(part.name)), []).append(part.digest)
        for own in recorded:
            if own.kind == "variable":
                digests["variable", _encodable(inputs.describe(own))] = [own.digest]
        parts = [(*key, _short(digest_of(*dict.fromkeys(own)))) for key, own in digests.items()]
        parts.sort(key=lambda part: _ORDER[part[0]])
        return cls(os.getpid(), _working_folder(), parts)

    @classmethod
    def decode(cls, encoded: bytes) -> "Account":
        try:
            return msgspec.msgpack.decode(encoded, type=cls)
        except msgspec.DecodeError:  # any client may have written it
            return cls(is_whole=False)

    def encode(self, most_parts: int) -> bytes:
        kept = Account(self.pid, self.folder, self.parts[:most_parts])
        kept.is_whole = len(self.parts) <= most_parts
        return msgspec.msgpack.encode(kept)

    def differences(self, earlier: "Account") -> list[Key]:
        """What has changed, or if nothing has then what is new."""
        before = {(kind, name): digest for kind, name, digest in earlier.parts}
        now = {(kind, name): digest for kind, name, digest in self.parts}
        changed = [key for key in now if before.get(key, now[key]) != now[key]]
        if changed or not earlier.is_whole:
            return changed
        return [key for key in now if key not in before]


def why(recipe: Recipe, stored: Sequence[Manifest], latest: m.LatestBuild | None) -> str:
    """`latest` is the last build of its family, whose value may have gone."""
    if recipe.broken:
        return f"the stored value no longer opens: {next(iter(recipe.broken.values()))}"
    newest_first = sorted(stored, key=lambda manifest: -manifest.built_at)
    for manifest in newest_first:
        if manifest.fingerprint == recipe.snapshot.fingerprint:
            changed = [*map(inputs.describe, recipe.changed_inputs(manifest))]
            return f"{_listed(changed)} changed" if changed else "its ttl_s has passed"
    if newest_first:
        changes = _changes_since(newest_first[0].parts, recipe)
        return f"{changes or 'something that it uses'} changed"
    if latest is None:
        return "there is no stored value"
    if changes := _changes_since(latest.parts, recipe):
        return f"{changes} changed"
    return "the stored value has expired, or was evicted or cleared"


def _changes_since(parts: bytes, recipe: Recipe) -> str:
    differences = Account.of(recipe.snapshot).differences(Account.decode(parts))
    return _listed(map(_describe, differences))


def is_superseded(recipe: Recipe, manifest: Manifest) -> bool:
    """Whether no caller can use that version again."""
    if manifest.fingerprint != recipe.snapshot.fingerprint:
        return False
    changed = recipe.changed_inputs(manifest)
    if any(own.kind == "variable" for own in changed):  # another process may have the old value
        return False
    is_same_folder = Account.decode(manifest.parts).folder == _working_folder()
    if any(is_same_folder or os.path.isabs(own.subject) for own in changed):
        return True
    return not changed and recipe.rules.has_expired(manifest)


def values_that_divide(account: Account, snapshot: Snapshot, latest: m.LatestBuild) -> str:
    """Names the values, if only they keep this process from sharing another's build."""
    earlier = Account.decode(latest.parts)
    differences = account.differences(earlier)
    if earlier.pid == account.pid or any(_ORDER[kind] != 2 for kind, _ in differences):
        return ""
    names = [name for _, name in differences]
    if not any(map(_OF_ONE_PROCESS.search, names)):
        # An edit between two runs, another object or other data is a good reason for two copies.
        groups = (strings for name, strings in snapshot.string_groups() if name in names)
        is_other_data = any(map(paths.paths_among, groups))
        if latest.pid is None or is_other_data or all(own.startswith("self.") for own in names):
            return ""
    return _listed(map(_describe, differences))


def _describe(key: Key) -> str:
    kind, name = key
    if kind == "library":
        return f"the version of {name}"
    return name if kind == "variable" else f"`{name}`"


def _listed(names: Iterable[str]) -> str:
    shown = list(dict.fromkeys(names))
    if len(shown) > _MOST_NAMED:
        shown[_MOST_NAMED - 1 :] = [f"{len(shown) - _MOST_NAMED + 1} more"]
    return " and ".join(filter(None, (", ".join(shown[:-1]), *shown[-1:])))


def _short(digest: bytes) -> bytes:
    return digest[:_DIGEST_BYTES]


def _working_folder() -> bytes:
    return _short(text_digest(files.working_folder()))


def _encodable(name: str) -> str:
    return name[:120].encode(errors="replace").decode()
