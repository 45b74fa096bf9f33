"""Bridge's own collections."""

from typing import Any

from bridge.codecs.converters import record_map, records
from bridge.codecs.interface import Annotated, Writing

COLLECTIONS = (records.Records, record_map.RecordMap)


def split(x: Any, writing: Writing) -> Annotated | None:
    if isinstance(x, records.Records):
        return records.split(x, writing)
    if isinstance(x, record_map.RecordMap):
        return record_map.split(x, writing)
    return None


REBUILDERS = {"bridge.records": records.rebuild, "bridge.record_map": record_map.rebuild}
