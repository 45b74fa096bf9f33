"""A tokenizer's `Encoding`, which gives a `BatchEncoding` its words and offsets."""

from typing import Any

from tokenizers import Encoding

from bridge.codecs.interface import Annotated, Writing


def split(x: Any, _: Writing) -> Annotated | None:
    """Its state is JSON, so opening it runs no code."""
    return Annotated("tokenizers.encoding", x.__getstate__()) if type(x) is Encoding else None


def _encoding(state: Any, *_: object) -> Any:
    encoding = Encoding()
    encoding.__setstate__(state)
    return encoding


REBUILDERS = {"tokenizers.encoding": _encoding}
