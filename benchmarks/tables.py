"""Markdown, as the docs have it."""

import argparse
import re
from collections.abc import Callable, Mapping, Sequence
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


def run(command: str, description: str, tables: Mapping[str, Callable[[float], str]]) -> None:
    """The command of a benchmark whose tables each come from a function of the scale."""
    parser = argparse.ArgumentParser(prog=command, description=description)
    parser.add_argument("--only", choices=tables, nargs="+", default=tables)
    parser.add_argument("--scale", type=float, default=1.0, help="under 1 shrinks everything")
    parser.add_argument("--write", type=Path, help="also update the docs in this checkout")
    options = parser.parse_args()
    for name in options.only:
        table = tables[name](options.scale)
        print(f"{name}:\n\n{table}", flush=True)
        if options.write:
            for page in ("README.md", "docs/performance.md"):
                if (options.write / page).exists():
                    put_in(options.write / page, {name: table})
