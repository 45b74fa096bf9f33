"""Byte counts as people write and read them."""

import operator
import re
from decimal import Decimal
from typing import Any

_SIZE = re.compile(r"([0-9][0-9_]*(?:\.[0-9]+)?)\s*(?:([kmgt])(i?b?)|b|bytes)?", re.IGNORECASE)


def parse_size(value: Any) -> int:
    """Read `4096`, `512MiB`, `1.5 GB` or `2g`. Only `kB`, `MB`, `GB` and `TB` are decimal."""
    if isinstance(value, str) and (match := _SIZE.fullmatch(value.strip())):
        number, prefix, rest = match.groups()
        if prefix:
            base = 1000 if rest.lower() == "b" else 1024
            return int(Decimal(number) * base ** ("kmgt".index(prefix.lower()) + 1))
        if "." not in number:
            return int(Decimal(number))
    elif isinstance(value, float) and value.is_integer():
        return int(value)
    elif hasattr(value, "__index__") and not isinstance(value, bool):
        return operator.index(value)
    raise ValueError("a size such as 4096 or '512MiB'")


def short_size(size_bytes: int) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size_bytes >> power:
            return f"{size_bytes / (1 << power):.1f}".removesuffix(".0") + f" {unit}"
    return f"{size_bytes} B"


def exact_size(size_bytes: int) -> str:
    """For errors, where two sizes that round alike must still be told apart."""
    if size_bytes < 1024 or size_bytes >> 80:
        return f"{size_bytes} bytes"
    return f"{size_bytes} bytes ({short_size(size_bytes)})"


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
