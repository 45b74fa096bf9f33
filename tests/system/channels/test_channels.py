import gc
import signal
import time

import numpy as np
import psutil
import pyarrow as pa
import pytest
import torch

import bridge
from bridge.wire.messages import ChannelListing, ListChannels
from tests.support.common import MiB, eventually
from tests.support.observe import address, ask_worker, await_waiters, groups_of, in_arena, is_empty
from tests.support.processes import kill, suspend
from tests.unit.codecs.test_trees import LEAVES, assert_same


def drain(channel):
    items = []
    with pytest.raises(TimeoutError):
        while True:
            items.append(channel.receive(0))
    return items


def test_anything_that_put_takes_arrives_in_order_and_is_freed(client):
    values = [make() for make in LEAVES.values()]
    values += [False, 0, values.copy()]
    channel = client.channel("c", depth=len(values))
    for value in values:
        channel.send(value)
    channel.finish()
    assert_same(list(channel), values)
    assert is_empty(client)


@pytest.mark.parametrize("first", ["sender", "receiver"])
def test_processes_start_in_any_order(client, other, first):
    send = "c = client.channel('c', depth=2)\nfor i in range(50): c.send(np.full(9, i))\nc.finish()"
    if first == "sender":
        other.send(send)
        eventually(lambda: client.stats().handles >= 2)
    channel = client.channel("c")
    if first == "receiver":
        other.send(send)
    assert [item[0] for item in channel] == list(range(50))
    assert other.receive() is None


def test_each_item_goes_to_one_receiver(worker, peer, client):
    channel = client.channel("c", depth=4)
    peers = [peer(worker, mode) for mode in ("attached", "plain", "attached") * 2]
    for receiver in peers[:3]:
        receiver.send("[x.__iadd__(1).tolist() for x in client.channel('c')]")  # each is its own
    for number, sender in enumerate(peers[3:]):
        sender.send(
            f"c = client.channel('c')\nfor i in range(600): c.send(np.array([{number}, i]))"
        )
    assert [sender.receive() for sender in peers[3:]] == [None] * 3
    channel.finish()
    got = [receiver.receive() for receiver in peers[:3]]
    assert sorted(sum(got, [])) == [[n, i] for n in (1, 2, 3) for i in range(1, 601)]  # noqa: RUF017
    for own in got:
        assert sorted(own, key=lambda item: item[0]) == sorted(own)
    assert is_empty(client)


def test_a_full_channel_holds_its_sender_back(worker, client, other, pool):
    channel = client.channel("c", depth=2)
    channel.send(0), channel.send(1)
    for timeout_s in (0, 0.1):
        with pytest.raises(TimeoutError, match="'c' is still full"):
            channel.send(np.ones(3), timeout_s=timeout_s)
    assert client.stats().handles == 2
    waiting = pool.submit(channel.send, 2, timeout_s=None)
    await_waiters(worker)
    assert not waiting.done() and other("client.channel('c').receive()") == 0
    waiting.result(10)
    assert drain(channel) == [1, 2]


def test_drop_oldest_keeps_the_latest(client, stack, worker):
    events = stack.enter_context(bridge.subscribe(worker.endpoint))
    channel = client.channel("c", depth=3, overflow="drop_oldest")
    for number in range(10):
        channel.send(number, timeout_s=0)
    assert client.stats().handles == 3 and drain(channel) == [7, 8, 9]
    closes = [e for e in (events.receive(10) for _ in range(30)) if e.name.endswith("close")]
    assert [event.metadata["reason"] for event in closes] == ["dropped"] * 7 + ["taken"] * 3


def test_the_ring_goes_round(attached):
    channel, x = attached.channel("c", depth=65_536), np.zeros(1)
    for start in (0, 65_536):
        for x[0] in range(start, start + 65_536):
            channel.send(x, timeout_s=0)
        with pytest.raises(TimeoutError):
            channel.send(x, timeout_s=0)
        assert [item[0] for item in drain(channel)] == list(range(start, start + 65_536))
    assert is_empty(attached)


@pytest.mark.parametrize("make", [np.zeros, torch.zeros, lambda n: {"x": np.zeros(n)}])
def test_an_item_is_writable_in_place(client, mode, make):
    first, second = client.channel("first"), client.channel("second")
    first.send(make(MiB))
    for channel in (first, second):  # also once it has been passed on
        item = channel.receive()
        x = item["x"] if isinstance(item, dict) else item
        x += 1
        if mode == "attached":
            pointer = x.data_ptr() if torch.is_tensor(x) else address(x)
            maps = psutil.Process().memory_maps(grouped=False)
            (own,) = (
                m for m in maps if range(*(int(a, 16) for a in m.addr.split("-"))).count(pointer)
            )
            assert in_arena(pointer) and own.perms == "rw-s"
        second.send(item)
        total = x.sum()
        del item, x
    assert total == 2 * MiB


@pytest.mark.parametrize("holder", ["its sender", "a handle", "a view", "an importer"])
def test_an_item_that_another_holds_is_read_only(attached, worker, peer, holder):
    channel, sender = attached.channel("c"), peer(worker)
    sender("c = client.channel('c'); x = client.empty(9); x[:] = 1")
    if holder == "a handle":
        sender("client.put(x); None")
    elif holder == "a view":
        sender("x = client.get(client.put(x), take=True)")
    sender("c.send(x)" if holder in ("its sender", "a view") else "c.send(x); del x")
    if holder == "an importer":
        sender("""
            from bridge.wire.messages import List, Listing
            x = client.get(client._connection.transport.ask(List(), Listing).entries[0].ref)
        """)
    assert not channel.receive().flags.writeable
    sender("y = client.empty(9); c.send(y); del y")
    assert channel.receive().flags.writeable


@pytest.mark.parametrize("overflow", ["block", "drop_oldest"])
def test_finishing_a_channel_that_fills_its_ring_keeps_every_item(attached, overflow):
    channel, x = attached.channel("c", depth=65_536, overflow=overflow), np.zeros(1)
    for x[0] in range(65_536):
        channel.send(x)
    channel.finish()
    assert [item[0] for item in channel] == list(range(65_536)) and is_empty(attached)


def test_deleting_a_long_channel_frees_every_item(attached):
    channel = attached.channel("c", depth=20_000)
    for _ in range(20_000):
        channel.send(np.zeros(1))
    channel.delete()
    eventually(lambda: is_empty(attached))


def test_finish_ends_every_wait(worker, client, other, pool):
    empty, full = client.channel("empty"), client.channel("full", depth=1)
    full.send(1)
    receiving, sending = pool.submit(list, empty), pool.submit(full.send, 2)
    await_waiters(worker, 2)
    other("client.channel('empty').finish(); client.channel('full').finish()")
    assert receiving.result(10) == [] and sending.exception(10).reason == "finished"
    full.finish()
    assert list(full) == [1]
    with pytest.raises(bridge.ChannelClosed, match="'full' is finished"):
        full.receive()
    assert is_empty(client)


def test_delete_discards_it_and_frees_its_name(worker, client, other, pool):
    empty, full = client.channel("empty"), client.channel("full", depth=1)
    full.send(1)
    waits = pool.submit(list, empty), pool.submit(full.send, 2)
    await_waiters(worker, 2)
    other("client.channel('empty').delete(); client.channel('full').delete()")
    assert [wait.exception(10).reason for wait in waits] == ["deleted"] * 2
    new = client.channel("full", depth=5)
    full.delete()
    with pytest.raises(bridge.ChannelClosed, match="was deleted"):
        full.send(3)
    assert drain(new) == [] and is_empty(client)


def test_options_are_adopted_and_conflicts_raise(client):
    early = client.channel("c")
    assert (early.depth, early.overflow) == (8, "block")
    client.channel("c", depth=1, overflow="drop_oldest")
    assert (client.channel("c").depth, client.channel("c", depth=1).overflow) == (1, "drop_oldest")
    early.send(1), early.send(2)
    assert drain(early) == [2]
    for option in ({"depth": 2}, {"overflow": "block"}):
        with pytest.raises(bridge.BadRequest, match=r"channel 'c' has .* conflicts"):
            client.channel("c", **option)


@pytest.mark.parametrize(
    "option",
    [
        {"depth": 0},
        {"depth": 1.5},
        {"depth": 1 << 17},
        {"overflow": "drop"},
        {"group": ""},
        {"name": 1},
        {"framework": "x"},
    ],
)
def test_a_bad_option_is_named(any_client, option):
    with pytest.raises(bridge.BadRequest, match=f"^{next(iter(option))}: expected"):
        any_client.channel(**{"name": "c", **option})


@pytest.mark.parametrize("how", ["exit", "kill", "close", "drop"])
def test_a_channel_that_nobody_has_open_expires(serve, clock, connect, peer, mode, how):
    worker = serve(orphan_ttl_s=100)
    client, sender = connect(worker), peer(worker, mode)
    sender("c = client.channel('c'); c.send(1); c.finish()")
    clock.advance(200)
    assert client.stats().handles == 1
    getattr(sender, how)() if how in ("exit", "kill") else sender(
        "c.close()" if how == "close" else "del c"
    )
    eventually(lambda: ask_worker(worker, ListChannels(), ChannelListing).channels[0].opened == 0)
    clock.advance(50)
    assert client.stats().handles == 1
    clock.advance(51)
    eventually(lambda: is_empty(client))
    (channel := client.channel("c")).send(2)
    assert drain(channel) == [2]


def test_items_outlive_their_sender_while_it_is_open(serve, connect, peer, mode):
    worker = serve(orphan_ttl_s=0)
    channel, sender = (client := connect(worker)).channel("c"), peer(worker, mode)
    sender("client.channel('c').send(1)")
    sender.exit()
    eventually(lambda: client.stats().clients == 1)
    assert drain(channel) == [1]


def test_a_killed_waiter_takes_nothing_and_leaves_nothing(client, worker, peer, other):
    channel = client.channel("c", depth=1)
    other("c = client.channel('c')")
    other.send("c.receive(None)")
    await_waiters(worker, 1, other)
    other.kill()
    eventually(lambda: groups_of(worker, "c")[None].receivers == 0)
    channel.send(1)
    blocked = peer(worker)
    blocked.send("client.channel('c').send(np.ones(9), timeout_s=None)")
    eventually(lambda: client.stats().handles == 2)
    blocked.kill()
    eventually(lambda: client.stats().handles == 1)
    assert drain(channel) == [1]


@pytest.mark.timer
def test_no_kill_or_stop_wedges_it_or_repeats_an_item(worker, attached, peer):
    channel, seen = attached.channel("c", depth=4), []
    random = np.random.default_rng(0)
    parent, results = peer(worker), attached.channel("results", depth=65_536)
    for turn in range(25):
        pids = parent(f"""
            pids = []
            for sends in (True, False):
                if not (pid := os.fork()):
                    c, results = client.channel("c"), client.channel("results")
                    for i in range(500):
                        c.send(np.array([{turn}, i])) if sends else results.send(c.receive(None))
                    time.sleep(60)
                    os._exit(0)
                pids.append(pid)
            pids
        """)
        seen.append(tuple(results.receive(10)))
        for pid in random.permutation(pids).tolist():
            time.sleep(random.uniform(0, 0.002))
            suspend(pid)
        seen += map(tuple, drain(channel))
        channel.send(np.array([turn, -1]), timeout_s=0)
        assert channel.receive(0).tolist() == [turn, -1]
        for pid in pids:
            kill(pid)
        seen += map(tuple, drain(results))
    assert len(set(seen)) == len(seen)
    eventually(lambda: is_empty(attached))


@pytest.mark.parametrize(
    "wait",
    [
        "list(c)",
        "c.send(1), c.send(2)",
        "c.request(1)",
        "client.lookup('x')",
        "c.wait_for_groups(2)",
    ],
)
def test_waiters_sleep_and_ctrl_c_interrupts_them(worker, other, attached, wait):
    other("c = client.channel('c', depth=1)")
    other.send(f"try: {wait}\nexcept KeyboardInterrupt: print(repr('interrupted'))")
    await_waiters(worker, 1, other)
    other.process.send_signal(signal.SIGINT)
    assert other.receive() == "interrupted"
    eventually(lambda: attached.stats().handles == ("send" in wait))


@pytest.mark.parametrize(
    "end", [pytest.param("worker", marks=pytest.mark.timer), "disconnect", "close"]
)
def test_a_wait_ends_with_its_worker_client_or_channel(worker, client, pool, end):
    channel = client.channel("c")
    waiting = pool.submit(channel.receive, None)
    await_waiters(worker)
    {"worker": worker.stop, "disconnect": client.disconnect, "close": channel.close}[end]()
    expected = bridge.ChannelClosed if end == "close" else bridge.WorkerUnavailable
    assert isinstance(waiting.exception(10), expected)


def test_an_item_in_a_missing_framework_is_not_lost(attached, other):
    (channel := attached.channel("c")).send({"x": torch.ones(2)})
    assert "needs the torch package" in other("""
        sys.modules["torch"], c = None, client.channel("c")
        try:
            c.receive()
        except bridge.UnsupportedType as error:
            message = str(error)
        message
    """)
    assert other("c.receive(framework='numpy')['x'].tolist()") == [1, 1]
    channel.send(torch.ones(1))
    assert other("client.channel('c', framework='numpy').receive().tolist()") == [1]


def test_a_kind_that_is_switched_off_takes_the_inline_route(worker, stack):
    client = stack.enter_context(bridge.connect(worker.endpoint, arrow=False))
    (channel := client.channel("c")).send(table := pa.table({"a": np.arange(9)}))
    got = channel.receive()
    assert got == table and not in_arena(got["a"].chunk(0).buffers()[1].address)
    assert is_empty(client)


def test_a_receiver_that_was_stopped_past_its_lease_goes_on(serve, connect, peer):
    worker = serve(lease_s=0.3)
    client, receiver = connect(worker), peer(worker, "plain")
    channel = client.channel("c")
    receiver("c = client.channel('c')")
    stopped = suspend(receiver.pid)
    eventually(lambda: client.stats().clients == 1)
    stopped.resume()
    channel.send(1)
    assert receiver("c.receive()") == 1


def test_a_channel_keeps_its_client(worker):
    channel = bridge.connect(worker.endpoint).channel("c")
    gc.collect()
    channel.send(1)
    assert channel.receive() == 1
