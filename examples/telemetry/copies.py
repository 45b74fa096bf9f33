"""A subscriber that adds up the bytes which were copied, and says why."""

from collections import Counter

import numpy as np

import bridge

with bridge.serve() as worker, bridge.subscribe(worker.endpoint) as events:
    with bridge.connect(worker.endpoint) as client:
        client.put(np.zeros(1000, "uint8"))
        client.put(client.empty(1000, "uint8"))
    with bridge.connect(worker.endpoint, enabled=False) as client:
        client.put(np.zeros(500, "uint8"))
    worker.stop()  # which ends the iteration

    copied: Counter[str] = Counter()
    for event in events:
        kind = event.name.rpartition(".")[2]
        if kind == "fallback" or (kind, event.metadata["route"]) == ("export", "staged"):
            cause = event.metadata.get("reason", "staged")
            copied[cause] += event.measurements["bytes"]
    print(dict(copied), "lost:", events.lost)
