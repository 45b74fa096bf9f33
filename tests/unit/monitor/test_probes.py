import json
import os
import shutil
import subprocess
import sys
import threading

import pytest

from bridge.common.endpoint import Endpoint
from bridge.monitor.history import History
from bridge.monitor.model import Device
from bridge.monitor.probes.base import Absent, BusyTime, Probe
from bridge.monitor.sampler import Sampler
from tests.support.processes import Peer, cli

GiB = 1 << 30


TOP = [sys.executable, "-m", "tests.support.standin.accelerators", "top", "--once"]


@pytest.fixture(scope="module")
def snapshot():
    return json.loads(subprocess.check_output([*TOP, "--json"], timeout=60))


def readings(snapshot, vendor):
    return [tuple(d.values())[1:] for d in snapshot["devices"] if d["id"].startswith(vendor)]


@pytest.mark.parametrize(
    ("vendor", "first", "second"),
    [
        (
            "nvidia",
            ("NVIDIA [bold]H100", 75, 19 * GiB, 80 * GiB, 61, 312.5),
            ("NVIDIA [bold]H100", None, 20 * GiB, 80 * GiB, None, None),
        ),
        (
            "amd",
            ("Instinct MI300X", 40, 3 * GiB, 192 * GiB, 55, 420),
            ("Instinct MI300X", None, 3 * GiB, 192 * GiB, None, None),
        ),
        (
            "intel",
            ("Intel Max 1550", pytest.approx(60, abs=15), 8 * GiB, 128 * GiB, 42, 300),
            ("Intel Max 1550", None, None, None, None, None),
        ),
        (
            "tpu",
            ("TPU v3 chip", 12.5, 8 * GiB, 16 * GiB, None, None),
            ("TPU v3 chip", 12.5, 0, 16 * GiB, None, None),
        ),
        (
            "neuron",
            ("trainium2 0, core 0", 100, 16 * GiB + 2, 32 * GiB, None, None),
            ("trainium2 0, core 1", 0, 0, 32 * GiB, None, None),
        ),
    ],
)
@pytest.mark.slow
def test_each_vendors_readings_in_our_units(snapshot, vendor, first, second):
    assert readings(snapshot, vendor) == [first, second]


@pytest.mark.slow
def test_a_process_has_its_memory_on_every_device_even_if_it_cannot_be_looked_at(snapshot):
    unseen, process = sorted(snapshot["processes"], key=lambda own: own["command"])
    assert (unseen["command"], unseen["device_memory_bytes"]) == ("(not visible)", GiB + 2)
    assert process["devices"] == ["nvidia:0", "amd:0", "intel:0", "tpu:0", "tpu:1", "neuron:0"]
    assert process["device_memory_bytes"] == (1 + 2 + 4 + 8 + 16) * GiB
    assert process["utilization_percent"] == 70 and process["rss_bytes"] > 0
    assert "accelerators" in process["command"]


@pytest.mark.slow
def test_a_device_that_fails_is_named(snapshot):
    assert list(snapshot["problems"]) == ["bridge", "nvidia", "amd", "intel"]
    assert snapshot["problems"]["nvidia"] == "device 2: GPU is lost"


@pytest.mark.slow
def test_a_library_of_another_version_says_so():
    shown = subprocess.check_output(TOP, text=True, env=os.environ | {"STANDIN_MISMATCHED": "1"})
    assert "version mismatch" in shown and "undefined symbol: amdsmi" in shown


@pytest.mark.gpu
def test_nvidias_readings_agree_with_its_own_tool():
    if not shutil.which("nvidia-smi"):
        pytest.skip("no nvidia-smi here")
    query = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    name, total_mib = subprocess.check_output(query, text=True).splitlines()[0].split(", ")
    with Peer() as holder:
        holder("import torch; held = torch.zeros(1 << 30, dtype=torch.uint8, device='cuda')")
        shown = json.loads(cli("top", "--once", "--json").stdout)
    device = shown["devices"][0]
    assert "nvidia" not in shown["problems"]
    assert (device["name"], device["memory_total_bytes"] >> 20) == (name, int(total_mib))
    assert GiB < device["memory_used_bytes"] and device["temperature_c"] and device["power_w"]
    assert any((own["device_memory_bytes"] or 0) > GiB for own in shown["processes"])


def test_busy_time_is_the_change_of_the_sum_within_bounds():
    clock = iter([0, 1000, 2000, 3000, 3000])
    busy = BusyTime(lambda: next(clock))
    assert busy.update(0, {1: 5000, 2: 100}) == (None, {})
    assert busy.update(0, {1: 5250, 2: 600}) == (75, {1: 25, 2: 50})
    assert busy.update(0, {2: 700}) == (0, {2: 10})  # one has exited
    assert busy.update(0, {2: 1600, 3: 900}) == (100, {2: 90})
    assert busy.update(1, {2: 1}) == (None, {})


def test_a_chart_keeps_500_samples_and_tells_absent_from_zero():
    history = History()
    for value in [100] * 50 + [50] * 496 + [0, None, 100, 0]:
        history.add([Device("x", "", value)])
    assert history.chart("x", "utilization_percent", 502, 100) == "  " + "▅" * 496 + "▁ █▁"
    assert history.chart("x", "utilization_percent", 50, 100) == "▅" * 49 + "█"
    assert history.chart("x", "power_w", 50, None) == " " * 50


class Scripted(Probe):
    def __init__(self, name, second):
        self.name, self.second, self.reads = name, second, 0

    def read(self):
        self.reads += 1
        if self.reads > 1:
            self.second()
        return [(Device(self.name, "chip", 50), [])]


def absent(_interval_s):
    raise Absent


def test_a_stuck_or_failing_probe_leaves_a_gap_and_holds_up_no_other(short_dir):
    release = threading.Event()
    probes = {
        "stuck": lambda _: Scripted("stuck", release.wait),
        "failing": lambda _: Scripted("failing", lambda: 1 / 0),
        "absent": absent,
        "unusable": lambda _: 1 / 0,
        "sound": lambda _: Scripted("sound", lambda: None),
    }
    with Sampler(Endpoint.parse(f"{short_dir}/none"), 0.05, probes) as sampler:
        assert [d.utilization_percent for d in sampler.sample(10).devices] == [50, 50, 50]
        sampler.sample(0.5)
        later = sampler.sample(0.5)
        assert [d.utilization_percent for d in later.devices] == [None, None, 50]
        assert later.problems.keys() == {"bridge", "stuck", "failing", "unusable"}
        assert later.problems["unusable"] == "division by zero"
        release.set()
        assert sampler.sample(10).devices[0].utilization_percent == 50
