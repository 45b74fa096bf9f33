"""Events, both ends of the socket that carries them, and what is made of them.

Only `attach` and `detach` are public.
"""

from bridge.telemetry.hooks import attach, detach

__all__ = ["attach", "detach"]
