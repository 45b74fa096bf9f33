"""Tells one build of Bridge from another."""

from bridge._native import LAYOUT
from bridge.common import version


def build_id() -> str:
    return f"{version.__version__} {LAYOUT:016x}"
