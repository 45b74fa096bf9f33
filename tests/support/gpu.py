import pytest

from tests.support.common import eventually

NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1"}


def export(peer, expression, options=""):
    """Exports from the peer, and gives the ref's map."""
    return peer(f"kit.export(client, {expression}, {options}).to_map()")


def device_bytes(client):
    return sum(device.used_bytes for device in client.stats().devices)


def becomes_empty(client):
    def is_empty():
        stats = client.stats()
        return (stats.handles, stats.used_bytes, device_bytes(client)) == (0, 0, 0)

    eventually(is_empty)


def transfers(events, count):
    """The next events but closes, in brief."""
    briefs = []
    while len(briefs) < count:
        event = events.receive(20)
        about = (event.metadata.get(key) for key in ("operation", "reason"))
        if not event.name.endswith(".close"):
            briefs.append(" ".join([event.name.rpartition(".")[2], *filter(None, about)]))
    with pytest.raises(TimeoutError):
        while events.receive(0.05).name.endswith(".close"):
            pass
    return briefs
