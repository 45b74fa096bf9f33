"""CURVE keys, in ZeroMQ's certificate files. A file may also hold bare keys, one a line."""

import os
import re
import struct
from dataclasses import dataclass
from pathlib import Path

import zmq
from zmq.utils import z85

from bridge.common.config import Settings, read_text
from bridge.errors import BadRequest

_KEY = r"[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}"
_QUOTE = "[\"'\u201c\u201d\u2018\u2019]"
_LINE = re.compile(
    rf"(?:(public|secret)-key\s*=\s*)?{_QUOTE}?({_KEY}){_QUOTE}?(?:\s+#.*)?", re.IGNORECASE
)
_OTHER_LINE = re.compile(
    r"|#.*|metadata|curve|(?!(public|secret)-key)[\w.-]+\s*=\s*\S.*", re.IGNORECASE
)


@dataclass(frozen=True, repr=False)
class Keys:
    """One side's own pair, as Z85 text. A client also has its worker's public key."""

    public: bytes
    secret: bytes
    worker: bytes = b""


def for_worker(settings: Settings) -> Keys | None:
    """None if it has no TCP port, or an insecure one."""
    if settings.listen is None or (settings.insecure and not settings.secret_key):
        return None
    if not (settings.secret_key and settings.authorized_keys):
        raise BadRequest(
            "listen: TCP needs secret_key and authorized_keys (see `bridge keygen`), or else "
            "insecure, which lets anyone who reaches the port read and change everything"
        )
    authorized(settings.authorized_keys)
    return _pair(settings.secret_key)


def for_client(settings: Settings) -> Keys | None:
    if not (settings.client_key or settings.worker_key):
        return None
    if not (settings.client_key and settings.worker_key):
        raise BadRequest("client_key and worker_key go together: give both")
    if len(found := set(_read(settings.worker_key)["public"])) != 1:
        raise BadRequest(f"{settings.worker_key}: expected one public key, found {len(found)}")
    own = _pair(settings.client_key)
    return Keys(own.public, own.secret, found.pop())


def authorized(path: str) -> set[bytes]:
    """The public keys in a file, or in a directory's `*.key` files."""
    files = sorted(Path(path).glob("[!.]*.key")) if os.path.isdir(path) else [Path(path)]
    return {key for file in files for key in _read(str(file))["public"]}


def create(stem: str) -> tuple[str, str]:
    """Write a new pair, and give the paths of the public and the secret file."""
    public, secret = (key.decode() for key in zmq.curve_keypair())
    lines = f'curve\n    public-key = "{public}"\n'
    files = {
        f"{stem}.key": (0o644, f"# A public CURVE key. Give it to the other side.\n{lines}"),
        f"{stem}.key_secret": (
            0o600,
            f'# A secret CURVE key. Keep it to yourself.\n{lines}    secret-key = "{secret}"\n',
        ),
    }
    for path in filter(os.path.lexists, files):
        raise BadRequest(f"{path} exists already; remove it first if you mean to replace it")
    for path, (mode, text) in files.items():
        try:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w") as file:
                file.write(text)
        except OSError as error:
            raise BadRequest(f"{path}: cannot write the key file: {error.strerror}") from None
    return f"{stem}.key", f"{stem}.key_secret"


def _pair(path: str) -> Keys:
    found = _read(path)
    if len(secrets := set(found["secret"])) != 1:
        raise BadRequest(
            f"{path}: expected one secret key, as in a .key_secret file, found {len(secrets)}"
        )
    public = zmq.curve_public(secret := secrets.pop())
    if set(found["public"]) - {public}:
        raise BadRequest(f"{path}: its public key does not belong to its secret key")
    return Keys(public, secret)


def _read(path: str) -> dict[str, list[bytes]]:
    found: dict[str, list[bytes]] = {"public": [], "secret": []}
    # Files that were joined into one keep their byte-order marks.
    for number, text in enumerate(
        read_text(path, "key").replace("\ufeff", "").split("\n"), start=1
    ):
        line = text.strip()
        if (match := _LINE.fullmatch(line)) and _is_key(key := match[2].encode()):
            found[(match[1] or "public").lower()].append(key)
        elif not _OTHER_LINE.fullmatch(line):  # never shown, since it may be a secret
            raise BadRequest(f"{path}: line {number} is no CURVE key of 40 characters")
    return found


def _is_key(text: bytes) -> bool:
    try:
        z85.decode(text)
    except (ValueError, OverflowError, struct.error):
        return False
    return True
