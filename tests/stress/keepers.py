"""The chaos test's clients that keep values: under names, on disk, in a cache and under a lock."""

import itertools
import time

import numpy as np

from tests.stress.actors import check, make

LAYERS = ("first", "second", "third")
CACHE_KEYS = 40


def model_of(number, layers):
    return {"number": number, "layers": layers, "sums": {k: int(x[0]) for k, x in layers.items()}}


def check_model(model):
    """It has the very layers that it was put with."""
    for key, layer in model["layers"].items():
        check(layer)
        assert layer[0] == model["sums"][key], "a layer of another version"
    return model["number"]


def publish(name, client, chance, log):
    """The only writer of its name. Each version shares all but one layer with the last."""

    def step():
        model = client.get(name)
        log("read", name, check_model(model))
        number = time.monotonic_ns()
        layers = model["layers"] | {chance.choice(LAYERS): make(client, chance, number)}
        log("naming", name, number)
        client.put(model_of(number, layers), name=name, share=True)
        log("named", name, number)
        time.sleep(0.005)

    return step


def use_cache(client, chance, log):
    cache = client.cache("samples", max_bytes="2MiB")

    def step():
        key = chance.randrange(CACHE_KEYS)
        sample = cache.get_or_put(key, lambda: make(client, chance, key), ignore="chance")
        assert check(sample) == key
        log("cached", 0)
        time.sleep(0.002)

    return step


def take_tickets(client, chance, log):
    """Two holders of the lock would take the same ticket."""

    def step():
        with client.lock("tickets"):
            ticket = int(client.get("tickets")[0])
            time.sleep(chance.choice((0, 0.002)))
            client.put(np.array([ticket + 1]), name="tickets")
            log("ticket", ticket)
        time.sleep(0.002)

    return step


def archive(client, chance, log):
    """Nobody receives these until the end, so most of them are spilled."""
    backlog, numbers = client.channel("backlog"), itertools.count(chance.getrandbits(40) << 20)

    def step():
        log("archiving", number := next(numbers))
        backlog.send(make(client, chance, number))
        log("archived", number)
        time.sleep(0.05)

    return step


class Versions:
    """What one name may hold, going by its writers' log."""

    def __init__(self):
        self._possible = {0}

    def follow(self, word, number):
        if word == "naming":
            self._possible.add(number)
        elif word == "named":
            self._possible = {number}
        else:
            self.check(number)

    def check(self, number):
        assert number in self._possible, f"version {number} is none of {self._possible}"
