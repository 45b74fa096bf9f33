import asyncio
import fcntl
import itertools
import json
import os
import pty
import struct
import subprocess
import sys
import termios

import numpy as np
import pytest
from rich.cells import cell_len

import bridge
from bridge.common.endpoint import Endpoint
from bridge.monitor.app import Top
from bridge.monitor.drawing import BAD
from bridge.monitor.history import graph
from bridge.monitor.sampler import Sampler
from bridge.monitor.screen import VIEWS, Screen
from tests.support.common import MiB
from tests.support.processes import cli, crash, python
from tests.unit.monitor.test_probes import Scripted


def test_once_shows_who_holds_what(worker, attached, peer):
    ref = attached.to_dlpack(np.zeros(MiB, np.uint8))
    reader, plain = peer(worker), peer(worker, "plain")
    reader(f"view = client.from_dlpack({ref.ref!r})")
    plain("client.put(np.ones(3)).ref")
    channel = attached.channel("fra\x1b[2Jmes", depth=4)
    channel.send(1)
    found = json.loads(cli("top", "--json", "--endpoint", worker.endpoint).stdout)
    rows = {row["pid"]: row for row in found["processes"]}
    assert rows.keys() == {os.getpid(), reader.pid, plain.pid, worker.pid}
    assert rows[os.getpid()]["handles"] == 2 and rows[os.getpid()]["handle_bytes"] > MiB
    assert (rows[reader.pid]["handles"], rows[reader.pid]["pinned_bytes"]) == (0, MiB)
    assert found["bridge"]["fallbacks"] == {"disabled": 1}
    assert found["host"]["memory_total_bytes"] > 0 and 0 <= found["host"]["cpu_percent"] <= 100
    plain.exit()
    text = cli("top", "--once", "--endpoint", worker.endpoint).stdout
    assert "fra\\x1b[2Jmes 1/4" in text and "disabled 1" in text and "that have gone" in text


def test_rates_are_those_of_the_interval(worker, client):
    client.put(np.ones(5), name="kept")
    with Sampler(Endpoint.parse(worker.endpoint), 1, {}) as sampler:
        assert sampler.sample(10).bridge.rates is None
        for _ in range(50):
            client.get(client.put(np.zeros(1000, np.uint8)), take=True)
        snapshot = sampler.sample(10)
        rates = snapshot.bridge.rates
        assert rates.bytes_per_s / rates.transfers_per_s == pytest.approx(1000)
        copies = 1 if snapshot.bridge.fallbacks else 0.5
        assert rates.copied_bytes_per_s / rates.bytes_per_s == pytest.approx(copies)
        assert 0 < rates.latency_ms["p50"] <= rates.latency_ms["p90"] <= rates.latency_ms["p99"]
        (own,) = (row for row in snapshot.processes if row.pid == os.getpid())
        assert own.copied_bytes_per_s == pytest.approx(rates.copied_bytes_per_s)
        assert own.bytes_per_s == pytest.approx(rates.bytes_per_s)
        assert own.transfers_per_s == pytest.approx(rates.transfers_per_s)
        crash(worker)
        client.stats()
        after = sampler.sample(10).bridge
        assert after.pid == worker.pid and (after.stats.handles, after.restarts) == (1, 1)


def test_an_attached_clients_fallback_counts_though_nobody_was_looking(worker, attached):
    attached.from_dlpack(attached.to_dlpack(attached.empty(8)[::-1])).torch()
    with Sampler(Endpoint.parse(worker.endpoint), 1, {}) as sampler:
        assert sampler.sample(10).bridge.fallbacks == {"layout": 1}


def test_with_no_worker_it_says_so_and_starts_none(short_dir):
    result = cli("top", "--once", env=os.environ | {"BRIDGE_RUNTIME_DIR": short_dir})
    assert (result.returncode, result.stderr) == (0, "") and "no worker is running" in result.stdout
    assert os.listdir(f"{short_dir}/bridge-{os.getuid()}") == []


@pytest.mark.parametrize(
    ("flags", "cause"),
    [([], "use --once"), *((["--interval", bad], "--interval") for bad in ("0", "nan", "-1"))],
)
def test_bad_use(flags, cause):
    result = cli("top", *flags)
    assert result.returncode == 1 and cause in result.stderr


def test_a_missing_extra_is_named():
    code = """
        import sys
        sys.modules["prometheus_client"], sys.argv[1:] = None, ["metrics"]
        from bridge.cli import main
        main()
    """
    assert "'.[metrics]'" in python(code).stderr


def test_the_screen_sorts_filters_and_outlives_its_worker(peer):
    async def drive(app, worker, small, large):
        def lines():
            return [strip.text for strip in app.screen._compositor.render_strips()]

        def order():
            pids = (str(small.pid), str(large.pid))
            return [int(line.split()[0]) for line in lines() if line.strip().startswith(pids)]

        async def until(condition):
            async with asyncio.timeout(20):
                while not condition():
                    await pilot.pause(0.05)

        async with app.run_test(size=(80, 24)) as pilot:
            await until(lambda: order() == [large.pid, small.pid])
            await until(lambda: any("util 50%" in line and "▅▅" in line for line in lines()))
            assert any("[red]gpu chip" in line for line in lines())
            assert any("COMMAND" in line for line in lines()) and "q quit" in lines()[-1]
            await pilot.press("?")
            await until(lambda: any("Show this help" in line for line in lines()))
            await pilot.press("4")
            await until(lambda: any("float64[131072]" in line for line in lines()) and not order())
            await pilot.press("1", "r")
            await until(lambda: order() == [small.pid, large.pid])
            await pilot.press("<")
            await until(lambda: any("HNDLv" in line for line in lines()))
            assert order() == [small.pid, large.pid]
            await pilot.press("/", *str(large.pid), "enter")
            await until(lambda: order() == [large.pid, large.pid])  # the second is the filter
            await pilot.press("escape")
            await until(lambda: order() == [small.pid, large.pid])
            worker.stop()
            await until(lambda: any("no worker is running" in line for line in lines()))
            await pilot.resize_terminal(20, 5)
            await pilot.press("q")
        assert app.return_code == 0

    probes = {"gpu": lambda _: Scripted("[red]gpu", lambda: None)}
    with bridge.serve() as worker, Sampler(Endpoint.parse(worker.endpoint), 0.1, probes) as sampler:
        small, large = peer(worker), peer(worker)
        small("refs = [client.put(np.ones(3)) for _ in range(3)]")
        large("ref = client.put(np.ones(1 << 17))")
        asyncio.run(drive(Top(sampler), worker, small, large))


@pytest.fixture
def busy_screen(serve, stack, tmp_path):
    worker = serve(capacity="16MiB", data_dir=tmp_path)
    client = stack.enter_context(bridge.connect(worker.endpoint))
    stack.enter_context(client.channel("st\x1buck", depth=1)).send(1)
    stack.enter_context(client.channel("flowing"))
    for size in range(1, 40):
        client.put(np.ones(size * 64, "u1"), name=f"名{size}")
    held = client.get(client.put(np.ones(15 * MiB, "u1"), name="leaked"), take=True)
    with Sampler(Endpoint.parse(worker.endpoint), 1, {}) as sampler:
        screen = Screen()
        for _ in range(2):
            screen.add(sampler.sample(10))
    yield screen
    del held


def texts(lines):
    return ["".join(text for text, _ in line) for line in lines]


@pytest.mark.parametrize("size", [(80, 24), (160, 50), (100, 30)])
def test_the_overview_fills_the_screen_and_has_no_empty_columns(busy_screen, size):
    shown = texts(lines := busy_screen.draw(*size))
    assert all(line.strip() for line in shown) and "DMEM" not in (page := "\n".join(shown))
    for words in ("ipc://", "restarts 0", "Arena", "Throughput", "Disk", "MOVE/s", "pinned for"):
        assert words in page

    def styles(words):
        return {
            s for text, line in zip(shown, lines, strict=True) if words in text for _, s in line
        }

    assert BAD in styles("blocked") and BAD in styles("Arena") and BAD not in styles("flowing")


def test_every_view_fits_any_terminal(busy_screen):
    for view, width, height in itertools.product(VIEWS, (1, 20, 79, 200), (1, 5, 24, 99)):
        busy_screen.view = view
        shown = texts(busy_screen.draw(width, height))
        assert [*map(cell_len, shown)] == [width] * height and all(map(str.isprintable, shown))
    busy_screen.view, busy_screen.scroll = "Handles", 999
    assert "of 41" in (shown := texts(busy_screen.draw(80, 24)))[3] and "名2 " in "".join(shown)


def test_a_narrow_screen_has_the_saving_beside_the_arenas_uses(worker, attached, peer):
    ref = attached.put(np.zeros(MiB, np.uint8), name="kept")
    readers = [peer(worker), peer(worker)]
    for reader in readers:
        reader(f"held = client.get({ref.ref!r})")
    pinned = attached.empty(MiB, "uint8")
    screen = Screen()
    with Sampler(Endpoint.parse(worker.endpoint), 1, {}) as sampler:
        screen.add(sampler.sample(10))
    shown = "\n".join(texts(screen.draw(80, 24)))
    assert "Saving 1 MiB" in shown and "handles 1.0M  pinned 1.0M" in shown
    del pinned


def test_a_graph():
    assert graph([None, 0, 1, 2, 3, 4], 4, 2) == ["    ▄█", " ▁▄███"]


@pytest.mark.slow
@pytest.mark.parametrize("key", [b"q", b"\x03"])
def test_in_a_terminal(worker, key):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    command = [sys.executable, "-m", "tests.support.standin.accelerators", "top", "--endpoint"]
    process = subprocess.Popen(
        [*command, worker.endpoint], stdin=theirs, stdout=theirs, stderr=theirs
    )
    os.close(theirs)
    with process, open(ours, "r+b", buffering=0) as terminal:
        shown = b""
        while not (b"H100" in shown and b"Arena" in shown):
            shown += terminal.read(4096)
        terminal.write(key)
        with pytest.raises(OSError, match="Input/output"):  # it has closed the terminal
            while terminal.read(4096):
                pass
    assert process.returncode == 0
