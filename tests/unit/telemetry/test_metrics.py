import signal
import urllib.request

import msgpack
import numpy as np
import zmq
from prometheus_client.parser import text_string_to_metric_families

import bridge
from tests.support.common import eventually
from tests.support.processes import cli


def scrape(process):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(process.greeting.split()[-1]) as reply:
        families = text_string_to_metric_families(reply.read().decode())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_counters_gauges_and_histograms(command, worker, attached):
    exporter = command("metrics", "--endpoint", worker.endpoint, "--port", "0")
    assert "http://127.0.0.1:" in exporter.greeting
    for _ in range(3):
        attached.get(attached.put(np.zeros(2000, np.uint8)), take=True)
    with zmq.Context() as context, context.socket(zmq.REQ) as socket:
        socket.connect(worker.endpoint)
        for number in range(20):
            socket.send_multipart([msgpack.packb({"op": "export", "reason": f'"{number}'}), b"x"])
            socket.recv()
    fallbacks = ("bridge_fallbacks_total", "export", "other")
    eventually(lambda: scrape(exporter).get(("bridge_transfer_size_bytes_count", "export")) == 23)
    found, labels = scrape(exporter), ("cpu", "dlpack", "export", "staged")
    assert found["bridge_transfers_total", *labels] == 3 and found[fallbacks] == 20
    assert found["bridge_copied_bytes_total", *labels] == 6000
    assert ("bridge_copied_bytes_total", "cpu", "dlpack", "import", "staged") not in found
    assert found["bridge_closes_total", "taken"] == 3 and found["bridge_handles",] == 20
    assert found["bridge_transfer_duration_seconds_bucket", "+Inf", "import"] == 3
    assert found["bridge_arena_capacity_bytes", "cpu"] == 256 << 20
    port = exporter.greeting.rpartition(":")[2].partition("/")[0]
    assert "cannot listen" in cli("metrics", "--endpoint", worker.endpoint, "--port", port).stderr
    exporter.send_signal(signal.SIGTERM)
    assert exporter.wait(30) == 0


def test_it_waits_for_each_worker(command, serve, short_dir):
    exporter = command("metrics", "--endpoint", f"{short_dir}/w", "--port", "0")
    closes = ("bridge_closes_total", "closed")
    for _ in range(2):
        eventually(lambda: scrape(exporter)["bridge_up",] == 0)
        before = scrape(exporter).get(closes, 0)
        with serve(f"{short_dir}/w") as worker, bridge.connect(worker.endpoint) as client:
            eventually(
                lambda before=before, client=client: (
                    client.close(client.put(1)) or scrape(exporter).get(closes, 0) > before
                )
            )
            assert scrape(exporter)["bridge_up",] == 1
