"""Text for a terminal. Clients' text is never let through as control codes."""

from collections.abc import Iterable, Mapping, Sequence


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def short_time(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} us"
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"


def long_time(seconds: float) -> str:
    """In its two largest units."""
    for large, large_s, small, small_s in (("d", 86400, "h", 3600), ("h", 3600, "m", 60)):
        if seconds >= large_s:
            return f"{seconds // large_s:.0f}{large} {seconds % large_s // small_s:02.0f}{small}"
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes}m {rest:02}s" if minutes else f"{rest}s"


def clip(text: str, width: int) -> str:
    """Printable, and at most that many cells wide."""
    from rich.cells import cell_len, set_cell_size

    text = printable(text)
    return text if cell_len(text) <= width else set_cell_size(text, max(width - 1, 0)) + "…"


def fit(
    rows: Sequence[Sequence[str]], width: int, gap: str, least: Mapping[int, int]
) -> list[list[str]]:
    """Clips the widest of the columns in `least`, each to no less than that, until the rows fit."""
    from rich.cells import cell_len

    columns = zip(*rows, strict=True)
    widths = [max(cell_len(printable(cell)) for cell in column) for column in columns]
    for _ in range(sum(widths) + len(gap) * (len(widths) - 1) - width):
        if not (spare := [column for column in least if widths[column] > least[column]]):
            break
        widths[max(spare, key=lambda column: widths[column] - least[column])] -= 1
    return [[*map(clip, row, widths)] for row in rows]


def describe(kind: str, dtype: str | None, shape: Sequence[int], device: str) -> str:
    where = "" if device == "cpu" else f"@{device}"
    return f"{dtype or ('tree' if kind == 'tree' else 'table')}[{'x'.join(map(str, shape))}]{where}"


def type_name(kind: type) -> str:
    """With its package, as in `faiss.IndexFlatL2`."""
    package = printable(str(kind.__module__)).partition(".")[0][:30]
    name = printable(kind.__name__)[:60]
    return name if package in ("builtins", "__main__", "__mp_main__") else f"{package}.{name}"


def align(rows: Iterable[Sequence[str]], gap: str, to_right: Sequence[bool] = ()) -> list[str]:
    """One line a row, in columns, with nothing cut short."""
    from rich.cells import cell_len

    lines = [list(map(printable, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

    def pad(column: int, cell: str) -> str:
        space = " " * (widths[column] - cell_len(cell))
        return space + cell if to_right and to_right[column] else cell + space

    return [gap.join(pad(*cell) for cell in enumerate(line)).rstrip() for line in lines]
