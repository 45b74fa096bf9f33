"""Markdown, as the docs have it."""

from collections.abc import Sequence


def print_table(headings: list[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (headings, ["---"] * len(headings), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print()
