"""Tells one build of Bridge from another."""

import bridge
from bridge._native import LAYOUT


def build_id() -> str:
    return f"{bridge.__version__} {LAYOUT:016x}"
