"""Text for a terminal. Clients' text is never let through as control codes."""

from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def short_time(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} us"
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"


def align(rows: Iterable[Sequence[str]], gap: str, to_right: Sequence[bool] = ()) -> list[str]:
    """One line a row, in columns, with nothing cut short."""
    from rich.cells import cell_len

    lines = [list(map(printable, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

    def pad(column: int, cell: str) -> str:
        space = " " * (widths[column] - cell_len(cell))
        return space + cell if to_right and to_right[column] else cell + space

    return [gap.join(pad(*cell) for cell in enumerate(line)).rstrip() for line in lines]
