"""Pretrained models, for tests that skip where those cannot be fetched."""

import pytest

MINI = "sentence-transformers/all-MiniLM-L6-v2"


def pretrained(name, load):
    try:
        return load(name)
    except OSError as error:
        pytest.skip(f"the model cannot be fetched: {error}")
