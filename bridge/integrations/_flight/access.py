"""Who may call: those who show the token, as a bearer token or as the password of any user."""

import base64
import hmac
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from pyarrow import flight

from bridge.common.config import read_text
from bridge.errors import BadRequest

_LEAST_CHARACTERS = 16


def read_token(path: Path) -> str:
    token = read_text(path, "token").strip()
    if not re.fullmatch(rf"[!-~]{{{_LEAST_CHARACTERS},}}", token):  # never shown, as it is a secret
        raise BadRequest(
            f"{path}: expected one line of at least {_LEAST_CHARACTERS} ASCII characters and no "
            "spaces, such as `openssl rand -hex 32` writes"
        )
    return token


def _shown_in(header: str) -> bytes:
    scheme, _, credential = header.partition(" ")
    if scheme.lower() == "bearer":
        return credential.encode()
    if scheme.lower() == "basic":
        with suppress(ValueError):  # Go's client leaves the padding out
            return base64.b64decode(credential + "==").partition(b":")[2]
    return b""


class RequireToken(flight.ServerMiddlewareFactory):  # type: ignore[misc]
    def __init__(self, token: str) -> None:
        self._token = token

    def start_call(self, info: Any, headers: dict[str, list[str]]) -> Any:
        shown = map(_shown_in, headers.get("authorization", ()))
        if not any(hmac.compare_digest(own, self._token.encode()) for own in shown):
            raise flight.FlightUnauthenticatedError(
                "this server needs its token, in the header 'authorization: Bearer TOKEN'"
            )
        return _Bearer(self._token) if info.method == flight.FlightMethod.HANDSHAKE else None


class _Bearer(flight.ServerMiddleware):  # type: ignore[misc]
    """A client that logs in with a password expects a bearer token for its later calls."""

    def __init__(self, token: str) -> None:
        self._token = token

    def sending_headers(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self._token}"}


class AcceptHandshake(flight.ServerAuthHandler):  # type: ignore[misc]
    """Flight refuses a handshake unless there is a handler. `RequireToken` has checked it."""

    def authenticate(self, outgoing: Any, incoming: Any) -> None:
        return None

    def is_valid(self, token: bytes) -> bytes:
        return b""
