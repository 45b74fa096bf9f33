"""Reads marker files by the rules of sysTrace's analyser."""

import re
from collections import defaultdict
from typing import NamedTuple

import pandas as pd

NO_RANK = 2147483647


class Operation(NamedTuple):
    name: str
    delay_ns: int
    duration_ns: int


def operations(directory):
    """By rank. It fails for anything that the analyser would skip or misread."""
    found = defaultdict(list)
    for path in directory.glob("mspti-marker-*.csv"):
        assert "--" not in path.name
        rank, frame = int(re.search(r"-(\d+)$", path.stem)[1]), pd.read_csv(path)
        assert frame.Id.dtype == frame.Timestamp.dtype == "int64"
        for _, rows in frame.groupby("Id", sort=False):
            times = {(row.SourceKind, row.Flag): row.Timestamp for row in rows.itertuples()}
            assert len(rows) == 4 and times.keys() == {(0, 16), (0, 32), (1, 16), (1, 32)}
            assert 0 < times[0, 16] <= times[0, 32] <= times[1, 16] <= times[1, 32]
            delay_ns, duration_ns = times[1, 16] - times[0, 32], times[1, 32] - times[1, 16]
            found[rank].append(
                Operation(rows.Name.iloc[0].partition("!")[0], delay_ns, duration_ns)
            )
    return found
