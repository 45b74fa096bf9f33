"""Where hosts fetch from, decided without any I/O."""

import random

import pytest

from bridge.integrations.dask.directory import Question, Replicas

ORIGIN = ("origin", "first", "")


def ask(replicas, host, now=0, ticket=None, **more):
    plain = Question(ticket or host, ticket or host, host, (ORIGIN,), (), False, 0, 2, 28)
    return replicas.choose(plain._replace(**more), now)


def finish(replicas, host):
    replicas.add(host, (host, f"on {host}", ""))
    replicas.end(host, 0, 0)


@pytest.mark.parametrize("hosts", [3, 7, 99])
@pytest.mark.parametrize("seed", range(3))
def test_no_host_sends_more_than_twice_in_any_order(hosts, seed):
    replicas, chance = Replicas(), random.Random(seed)
    waiting, fetching = [f"host {n}" for n in range(hosts)], []
    while waiting or fetching:
        if fetching and chance.random() < 0.3:
            finish(replicas, fetching.pop(chance.randrange(len(fetching))))
        elif waiting and ask(replicas, host := chance.choice(waiting)).action == "copy":
            waiting.remove(host)
            fetching.append(host)
    assert max(replicas.sent.values()) <= 2 and replicas.sent.total() == hosts


def test_a_hundred_hosts_take_six_rounds():
    replicas, waiting, rounds = Replicas(), {f"host {n}" for n in range(99)}, 0
    while waiting:
        served = {host for host in waiting if ask(replicas, host).action == "copy"}
        for host in served:
            finish(replicas, host)
        waiting, rounds = waiting - served, rounds + 1
    assert rounds == 6


def test_a_hosts_processes_share_a_fetch_unless_it_has_gone_quiet():
    replicas = Replicas()
    assert ask(replicas, "a").place == ORIGIN
    assert ask(replicas, "a", 1, "second").action == "wait"
    assert ask(replicas, "a", 3, "second").place == ORIGIN
    finish(replicas, "a")
    assert ask(replicas, "a", 3, "third").place == ("a", "on a", "")


def test_a_wait_for_a_silent_host_counts_only_for_those_who_were_waiting():
    replicas = Replicas()
    for now in (0, 10, 20):
        assert ask(replicas, "a", now, age_s=now).silent_s == now
        replicas.end("a", 10, now + 10)
    assert ask(replicas, "b", 30, age_s=30) == ("none", None, 0, ("origin",))
    assert ask(replicas, "c", 30, age_s=5).silent_s == 5
    assert ask(replicas, "d", 99, age_s=60) == ("copy", ORIGIN, 0, ())


def test_one_builds_for_as_long_as_it_takes():
    replicas, new = Replicas(), {"known": (), "may_build": True}
    assert ask(replicas, "a", **new).action == "build"
    assert ask(replicas, "b", 1000, **new).action == "wait"
    replicas.end("a", 0, 1000)
    assert ask(replicas, "b", 1000, **new).action == "build"
