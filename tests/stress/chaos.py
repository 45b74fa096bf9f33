"""Clients exchange checksummed tensors while they, the worker and the supervisor are killed, paused
and interrupted: `python -m tests.stress.chaos --faults 1000 --seed 1`.

Every item whose `send` returned must be received exactly once, unless a receiver was killed with
it. Receivers are killed only in every other round, so in the rest nothing at all may be missing.

The seed fixes the faults and the data. Where each fault lands is up to the scheduler.
"""

import argparse
import multiprocessing
import os
import random
import signal
import tempfile
import threading
import time
from collections import Counter, defaultdict
from contextlib import suppress
from glob import glob

import psutil

import bridge
from tests.stress.actors import act, answer, check, consume, count, make, produce, watch
from tests.support.common import eventually
from tests.support.observe import is_empty
from tests.support.processes import cli

ROUTES = ("attached", "attached", "plain", "remote")
LEASE_S, LONG_S = 1, 1.8
FAULTS = {  # and their weights
    "killed": 36,
    "killed with the worker": 6,
    "stopped": 28,
    "interrupted": 26,
    "paused past the lease": 4,
}
ROUND = 50  # faults


class Run:
    def __init__(self, worker, log, seed):
        self.worker, self.log, self.chance = worker, log, random.Random(seed)
        self.client = bridge.connect(worker.endpoint, timeout_s=120)
        self.supervisor = psutil.Process(worker.pid).parent()
        self.counts, self.last_seen, self.unread = Counter(), Counter(), b""
        self.numbers = defaultdict(Counter)  # by the word in the log
        self.sent, self.receivers_killed = [set()], [0]  # in each round
        self.spawner = multiprocessing.get_context("forkserver")
        self.spawner.set_forkserver_preload(
            ["tests.support.processes", "tests.stress.actors", "bridge.client.client"]
        )
        self.actors, self.timers = [], []

    def start(self, role, route):
        urls = self.worker.endpoint, self.worker.listen
        arguments = role, route, urls, self.chance.getrandbits(32), self.log.name
        (process := self.spawner.Process(target=act, args=arguments, daemon=True)).start()
        return process, role, route

    def follow(self):
        """Every handle whose export has returned must be there."""
        *lines, self.unread = (self.unread + self.log.read()).split(b"\n")
        for pid, word, number, *ref in (line.decode().split() for line in lines):
            self.numbers[word][number] += 1
            self.last_seen[int(pid)] += 1
            if word == "sent":
                self.sent[-1].add(number)
            if ref:
                assert check(self.client.get(ref[0], take=True)) == int(number)
        for process, role, route in self.actors:
            assert process.exitcode is None, f"{role.__name__}, {route}, has failed"

    def fault(self):
        (how,) = self.chance.choices(list(FAULTS), list(FAULTS.values()))
        place = self.chance.randrange(-len(self.actors) // 2, len(self.actors))
        pause_s = LONG_S if how == "paused past the lease" else self.chance.uniform(0, 0.03)
        if place < 0:
            self.fault_the_service(how, pause_s)
            return
        process, role, route = self.actors[place]
        if "killed" in how and role is consume and len(self.sent) % 2:
            how = "stopped"
        if how == "interrupted" and not self.last_seen[process.pid]:  # it has no handler yet
            how = "stopped"
        self.counts["clients", how] += 1
        if how == "interrupted":
            os.kill(process.pid, signal.SIGINT)
        elif "killed" not in how:
            self.pause([psutil.Process(process.pid)], pause_s)
        else:
            if how == "killed with the worker":
                self.kill_the_worker()
            process.kill(), process.join()
            self.receivers_killed[-1] += role is consume
            self.actors[place] = self.start(role, route)

    def fault_the_service(self, how, pause_s):
        if how == "interrupted":
            long = self.chance.random() < 0.05
            self.counts["the supervisor", "paused past the lease" if long else "stopped"] += 1
            self.pause([self.supervisor], LONG_S if long else 10 * pause_s)
        elif "killed" not in how:
            self.counts["the worker", how] += 1
            self.pause(self.supervisor.children(), pause_s)
        else:
            self.counts["the worker", "killed" if how == "killed" else "killed twice"] += 1
            self.kill_the_worker()
            if how != "killed":  # the second is likely to be recovering
                time.sleep(pause_s)
                self.kill_the_worker()

    def kill_the_worker(self):
        for worker in self.supervisor.children():
            with suppress(psutil.NoSuchProcess):
                worker.kill()

    def pause(self, processes, pause_s):
        """Other faults go on meanwhile."""

        def resume(process):
            with suppress(psutil.NoSuchProcess):
                process.resume()

        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
            self.timers.append(threading.Timer(pause_s, resume, [process]))
            self.timers[-1].start()

    def end_round(self):
        """Nobody hangs, and what was sent arrives."""
        while self.timers:
            self.timers.pop().join()
        self.follow()
        before, pids = self.last_seen.copy(), [process.pid for process, *_ in self.actors]
        eventually(lambda: self.follow() or all(self.last_seen[p] > before[p] for p in pids), 90)
        sent, killed = self.sent[-1], self.receivers_killed[-1]
        self.sent.append(set()), self.receivers_killed.append(0)
        try:
            eventually(lambda: self.follow() or len(self.missing(sent)) <= killed, 60)
        except AssertionError as error:
            error.add_note(f"with {killed} receivers killed, these were lost: {self.missing(sent)}")
            raise

    def missing(self, sent):
        return {number for number in sent if number not in self.numbers["got"]}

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
    settings = {"listen": "tcp://127.0.0.1:0", "insecure": True, "max_restarts": 2 * faults}
    with (
        bridge.serve(capacity="2GiB", lease_s=LEASE_S, orphan_ttl_s=12, **settings) as worker,
        tempfile.NamedTemporaryFile() as log,
    ):
        chaos = Run(worker, log, seed)
        client, numbers = chaos.client, chaos.numbers
        at_rest = _resources(worker)
        items, calls = client.channel("items", depth=6), client.channel("calls")
        frames = client.channel("frames", depth=1000)
        client.put(make(client, chaos.chance, 0), name="latest")
        chaos.actors += [chaos.start(r, route) for r in (produce, consume) for route in ROUTES]
        chaos.actors += [chaos.start(answer, route) for route in ROUTES[1:3]]
        chaos.actors += [chaos.start(count, "attached"), chaos.start(watch, "plain")]
        for done in range(faults):
            if done % ROUND == 0:
                chaos.end_round()
            chaos.fault()
            time.sleep(chaos.chance.uniform(0, 0.08))
            chaos.follow()
        chaos.end_round()

        chaos.stop(produce, count)
        items.finish(), calls.finish(), frames.finish()
        for process, *_ in chaos.actors:
            process.join(60)
            assert process.exitcode == 0
        chaos.actors.clear()
        chaos.follow()
        eventually(lambda: client.stats().clients == 1)
        numbers["got"].update(str(check(x)) for x in items)  # given back by a receiver that died
        assert max(numbers["got"].values()) == max(numbers["served"].values()) == 1, "a repeat"
        assert numbers["got"].keys() <= numbers["sending"].keys(), "an item that nobody sent"
        lost = [len(chaos.missing(sent)) for sent in chaos.sent]
        assert all(map(int.__le__, lost, chaos.receivers_killed)), "an item was lost"
        client.close("latest")
        try:
            eventually(lambda: is_empty(client), 40)
            eventually(lambda: _resources(worker) == at_rest)
        except AssertionError as error:
            error.add_note(f"resources: {_resources(worker)}, and at rest {at_rest}")
            for command in (["ls"], ["top", "--once"]):
                error.add_note(cli(*command, "--endpoint", worker.endpoint).stdout)
            raise
    report = {f"{who} {how}": count for (who, how), count in sorted(chaos.counts.items())}
    report |= {word: counter.total() for word, counter in sorted(numbers.items())}
    killed = sum(chaos.receivers_killed)
    return report | {"receivers killed": killed, "items that died with their receiver": sum(lost)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    for what, total in run(**vars(parser.parse_args())).items():
        print(f"{what}: {total:,}")
