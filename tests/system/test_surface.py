"""Programs written against a release keep working, so `surface.txt` only ever gains lines."""

from pathlib import Path

from tests.system import surface

PINNED = set(Path(__file__).with_name("surface.txt").read_text().splitlines())


def test_nothing_public_has_changed_or_gone():
    assert sorted(PINNED - set(surface.everything())) == []


def test_nothing_has_become_public_by_accident():
    """If an addition is meant, run `python -m tests.system.surface > tests/system/surface.txt`."""
    assert sorted(set(surface.everything()) - PINNED) == []
