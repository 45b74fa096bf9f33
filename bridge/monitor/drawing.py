"""Lines of styled text, and the bars and boxes that are made of them."""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len

from bridge.common.display import clip

Span = tuple[str, str]  # a text, and its style in Rich's notation
Line = list[Span]

DIM, STRONG, FRAME, ACCENT = "#8b95a7", "bold #e6e9ef", "#4a5568", "#61afef"
GOOD, WARNING, BAD, OTHER = "#7ec97e", "#e5c07b", "#ef6b73", "#c792ea"
HEADING = "bold #c8d0de on #2b3240"

_WARNING_FROM, _BAD_FROM = 0.75, 0.9


def colour_of(share: float, otherwise: str = GOOD) -> str:
    """For something that is that full."""
    return BAD if share >= _BAD_FROM else WARNING if share >= _WARNING_FROM else otherwise


def width_of(line: Line) -> int:
    return sum(cell_len(text) for text, _ in line)


def sized(line: Line, width: int, padding: Span = (" ", "")) -> Line:
    """Cut short or padded to that width, and safe to print."""
    spans = []
    for text, style in line:
        if width > 0:
            spans.append((shown := clip(text, width), style))
            width -= cell_len(shown)
    return [*spans, (padding[0] * width, padding[1])]


def bar(parts: Iterable[tuple[float, str]], width: int) -> Line:
    """Each part is a share of the whole, with its colour. None that is above zero is left out."""
    line, total, filled = [], 0.0, 0
    for share, colour in parts:
        total += share
        cells = min(max(round(total * width) - filled, share > 0), width - filled)
        line.append(("■" * cells, colour))
        filled += cells
    return [*line, ("■" * (width - filled), "#333b4a")]


def rule(title: Line, note: Line, width: int) -> Line:
    """With the title at its left, and the note at its right if there is room."""
    left, right = [("─ ", FRAME), *title, (" ", "")], [(" ", ""), *note, (" ─", FRAME)]
    right = right if note and width_of(left) + width_of(right) <= width else []
    return sized(left, width - width_of(right), ("─", FRAME)) + right


def box(
    title: str, note: Line, lines: Iterable[Line], width: int, frame: str = FRAME
) -> list[Line]:
    """Its lines have four cells less than it has."""
    top = [(t, frame if s == FRAME else s) for t, s in rule([(title, STRONG)], note, width - 2)]
    return [
        [("╭", frame), *top, ("╮", frame)],
        *([("│ ", frame), *sized(line, width - 4), (" │", frame)] for line in lines),
        [("╰" + "─" * (width - 2) + "╯", frame)],
    ]


def side_by_side(blocks: Sequence[list[Line]], widths: Sequence[int]) -> list[Line]:
    return [
        [
            span
            for block, width in zip(blocks, widths, strict=True)
            for span in sized(block[row] if row < len(block) else [], width)
        ]
        for row in range(max(map(len, blocks)))
    ]


def split(width: int, count: int) -> list[int]:
    return [(width + number) // count for number in range(count)]
