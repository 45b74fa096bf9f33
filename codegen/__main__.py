"""With `--check`, it changes nothing, and fails if a file is stale."""

import sys
from pathlib import Path

from codegen import cpp_messages, cpp_tables, schema

ROOT = Path(__file__).parent.parent
GENERATORS = {
    "protocol/schema.json": schema.generate,
    "native/generated/limits.hpp": cpp_tables.limits,
    "native/generated/dtypes.hpp": cpp_tables.dtypes,
    "native/generated/errors.hpp": cpp_tables.errors,
    "native/generated/messages.hpp": cpp_messages.generate,
}


def stale(root: Path = ROOT) -> list[str]:
    return [
        name
        for name, generate in GENERATORS.items()
        if not (root / name).exists() or (root / name).read_text() != generate()
    ]


if __name__ == "__main__":
    for name in stale():
        if "--check" in sys.argv:
            sys.exit(f"{name} is stale: run python -m codegen")
        (ROOT / name).write_text(GENERATORS[name]())
