"""Markdown, as the docs have it."""

import re
from collections.abc import Sequence
from pathlib import Path


def markdown(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [[f"{c:,.0f}" if isinstance(c, float) else str(c) for c in row] for row in rows]
    return "".join(
        f"| {' | '.join(row)} |\n" for row in (headings, ["---"] * len(headings), *cells)
    )


def put_in(page: Path, tables: dict[str, str]) -> None:
    """Replace the table under each `<!-- name -->` line, where one of that name is given."""
    marked = re.compile(r"^(<!-- ([\w ]+) -->\n)((?:\|.*\n)*)", re.MULTILINE)
    text = marked.sub(lambda found: found[1] + tables.get(found[2], found[3]), page.read_text())
    page.write_text(text)
