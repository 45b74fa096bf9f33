"""Stamp events with the time at which a GPU stream reaches them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from bridge._native import Recorder
from bridge.errors import DeviceError
from bridge.gpu import devices, streams

__all__ = ["RecorderStats", "drain_recorded_events", "record_event_on_stream", "stats"]

_recorder = Recorder.create()


class RecorderStats(NamedTuple):
    pending: int  # queued on a stream that has not reached them
    buffered: int  # stamped, and not yet drained
    dropped: int  # for lack of room, since the process began
    lost: int  # queued in a context that failed, since the process began


def record_event_on_stream(
    stream_ptr: Any,
    event_type_name: str,
    session_id: str | int,
    str_metadata: Mapping[str, str] | None = None,
    int_metadata: Mapping[str, int] | None = None,
) -> None:
    """Queue an event behind the work on a CUDA or HIP stream, and return at once.

    `stream_ptr` is a stream's handle, or a CuPy or PyTorch stream. With None the event is stamped
    now, and no driver is needed. A full buffer drops the event, and `stats` counts that.
    """
    device, handle = None, 0
    if stream_ptr is not None:
        handle = streams.parse(stream_ptr, "stream_ptr")
        try:
            devices.visible()
        except DeviceError as error:
            raise DeviceError(
                f"cannot record on stream {handle:#x}: {error}; pass None for work on the host"
            ) from None
        device = streams.gpu_of(stream_ptr, streams.check(handle, "stream_ptr")).native
    _recorder.record(device, handle, event_type_name, session_id, str_metadata, int_metadata)


def drain_recorded_events() -> list[tuple[str, Any, float, dict[str, str], dict[str, int]]]:
    """Return and clear the stamped events, each stream's in its order.

    Each is `(event_type_name, session_id, timestamp, str_metadata, int_metadata)`, with the time in
    seconds since the epoch.
    """
    return _recorder.drain()


def stats() -> RecorderStats:
    return RecorderStats(*_recorder.counts())
