"""Producers and consumers exchange checksummed tensors while they and the worker are killed,
stopped and resumed: `python -m tests.faults.chaos --faults 1000 --seed 1`.

The seed fixes the faults and the data. Where each fault lands is up to the scheduler.
"""

import argparse
import itertools
import multiprocessing
import os
import random
import signal
import tempfile
import time
import warnings
import zlib
from collections import Counter
from contextlib import suppress
from glob import glob

import numpy as np
import psutil

import bridge
from tests.support import cli, eventually, is_empty

SIZES = (3, 100, 512, 9000, 140_000, 700_000)  # in words; the last takes two inline pieces
ROUTES = ("attached", "attached", "plain", "remote")


def make(client, chance, number):
    size = chance.choice(SIZES)
    x = client.empty(size, "int64") if chance.random() < 0.3 else np.empty(size, "int64")
    x[1:] = number
    x[2::7] = chance.getrandbits(62)
    x[0] = zlib.crc32(x[1:])
    return x


def check(x):
    assert x[0] == zlib.crc32(x[1:]), "a wrong byte"
    return int(x[1])


def produce(client, chance, log):
    items, calls = client.channel("items"), client.channel("calls")
    for number in itertools.count(chance.getrandbits(40) << 20):
        match chance.randrange(6):
            case 0:
                log("put", number, client.put(make(client, chance, number)).ref)
            case 1:
                client.put(make(client, chance, number), name="latest")
            case 2:
                try:
                    assert check(calls.request(make(client, chance, number))) == -number
                    log("answered", number)
                except bridge.RequestFailed as error:
                    assert error.reason == "died", error
            case _:
                items.send(make(client, chance, number))
                log("sent", number)


def consume(client, chance, log):
    held = []
    for x in client.channel("items"):
        log("got", check(x))
        held = [*held[-3:], x, client.get("latest")]
        for view in held:
            check(view)


def answer(client, chance, log):
    for request in client.channel("calls").requests():
        log("served", number := check(request.value))
        request.reply(make(client, chance, -number))


def _actor(role, route, urls, seed, path):
    warnings.simplefilter("ignore", bridge.FallbackWarning)
    file = os.open(path, os.O_WRONLY | os.O_APPEND)

    def log(*words):
        os.write(file, f"{os.getpid()} {' '.join(map(str, words))}\n".encode())

    client = bridge.connect(urls[route == "remote"], enabled=route != "plain", timeout_s=60)
    role(client, random.Random(seed), log)


class Run:
    def __init__(self, worker, log, seed):
        self.worker, self.log, self.chance = worker, log, random.Random(seed)
        self.client = bridge.connect(worker.endpoint)
        self.counts, self.last_seen, self.unread = Counter(), Counter(), b""
        self.numbers = {word: Counter() for word in ("put", "sent", "got", "served", "answered")}
        self.spawner = multiprocessing.get_context("forkserver")
        self.spawner.set_forkserver_preload(["tests.support", "bridge.client.client"])
        self.actors = []

    def start(self, role, route):
        urls = self.worker.endpoint, self.worker.listen
        arguments = role, route, urls, self.chance.getrandbits(32), self.log.name
        (process := self.spawner.Process(target=_actor, args=arguments, daemon=True)).start()
        return process, role, route

    def follow(self):
        """Every handle whose export has returned must be there."""
        *lines, self.unread = (self.unread + self.log.read()).split(b"\n")
        for pid, word, number, *ref in (line.decode().split() for line in lines):
            self.numbers[word][number] += 1
            self.last_seen[int(pid)] += 1
            if ref:
                assert check(self.client.get(ref[0], take=True)) == int(number)
        for process, role, route in self.actors:
            assert process.exitcode is None, f"{role.__name__}, {route}, has failed"

    def fault(self):
        place = self.chance.randrange(-len(self.actors) // 2, len(self.actors))
        who = "the worker" if place < 0 else self.actors[place][1].__name__
        pid = self.worker.pid if place < 0 else self.actors[place][0].pid
        kills, pause_s = self.chance.random() < 0.6, self.chance.uniform(0, 0.03)
        self.counts[who, "killed" if kills else "stopped"] += 1
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL if kills else signal.SIGSTOP)
            time.sleep(pause_s)
            if not kills:
                os.kill(pid, signal.SIGCONT)
        if kills and place >= 0:
            self.actors[place][0].join()
            self.actors[place] = self.start(*self.actors[place][1:])
        elif kills:
            eventually(lambda: self.worker.pid != pid)

    def await_everyone(self):
        before = self.last_seen.copy()
        pids = [process.pid for process, *_ in self.actors]
        eventually(lambda: self.follow() or all(self.last_seen[p] > before[p] for p in pids), 60)

    def stop(self, *roles):
        for actor in [actor for actor in self.actors if actor[1] in roles]:
            actor[0].kill()
            actor[0].join()
            self.actors.remove(actor)


def _resources(worker):
    """The supervisor's and the worker's descriptors, and their mappings of the arena."""
    family = [process := psutil.Process(worker.pid), process.parent()]
    maps = [sum("bridge-" in m.path for m in p.memory_maps(grouped=False)) for p in family]
    # Not by `net_connections`, whose tables may skip rows while other programs open sockets
    sockets = [
        sum("socket:" in os.path.realpath(fd) for fd in glob(f"/proc/{p.pid}/fd/*")) for p in family
    ]
    return maps, family[1].num_fds(), sockets


def run(faults, seed):
    settings = {"listen": "tcp://127.0.0.1:0", "insecure": True, "max_restarts": faults}
    with (
        bridge.serve(capacity="2GiB", lease_s=3, orphan_ttl_s=3, **settings) as worker,
        tempfile.NamedTemporaryFile() as log,
    ):
        chaos = Run(worker, log, seed)
        client, numbers = chaos.client, chaos.numbers
        at_rest = _resources(worker)
        items, calls = client.channel("items", depth=6), client.channel("calls")
        client.put(make(client, chaos.chance, 0), name="latest")
        chaos.actors += [chaos.start(r, route) for r in (produce, consume) for route in ROUTES]
        chaos.actors += [chaos.start(answer, route) for route in ROUTES[1:3]]
        chaos.await_everyone()
        for count in range(1, faults + 1):
            chaos.fault()
            time.sleep(chaos.chance.uniform(0, 0.08))
            chaos.follow()
            if count % 100 == 0 or count == faults:
                chaos.await_everyone()  # nobody hangs

        chaos.stop(produce)
        items.finish(), calls.finish()
        for process, *_ in chaos.actors:
            process.join(60)
            assert process.exitcode == 0
        chaos.actors.clear()
        chaos.follow()
        assert max(numbers["got"].values()) == max(numbers["served"].values()) == 1, "a repeat"
        lost = len(numbers["sent"] - numbers["got"])
        assert lost <= chaos.counts["consume", "killed"], (
            "an item was lost with no receiver's death"
        )
        client.close("latest")
        try:
            eventually(lambda: is_empty(client) and client.stats().clients == 1)
            eventually(lambda: _resources(worker) == at_rest)
        except AssertionError as error:
            error.add_note(f"resources: {_resources(worker)}, and at rest {at_rest}")
            for command in (["ls"], ["top", "--once"]):
                error.add_note(cli(*command, "--endpoint", worker.endpoint).stdout)
            raise
    report = {f"{who} {how}": count for (who, how), count in sorted(chaos.counts.items())}
    totals = {word: counter.total() for word, counter in numbers.items()}
    return report | totals | {"items that died with their receiver": lost}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    for what, count in run(**vars(parser.parse_args())).items():
        print(f"{what}: {count:,}")
