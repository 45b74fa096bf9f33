"""Every build says why, and a user can see what has been built."""

import json
import os
import re

import pytest

import bridge
from tests.support.processes import cli

WARNINGS = """
    def warned(call):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            call()
        return [str(own.message) for own in caught]
"""


def test_the_logger_and_an_event_give_the_reason(client, worker, stack, tmp_path, reasons):
    events = stack.enter_context(bridge.subscribe(worker.endpoint))
    path = tmp_path / "data.csv"

    def read():
        return path.read_text()

    for text in "12":
        path.write_text(text)
        assert client.get_or_put("x", read) == client.get_or_put("x", read) == text
    expected = ["there is no stored value", f"{path} changed"]
    assert reasons() == expected
    builds = (event.metadata for event in events if event.name == "bridge.build")
    for reason in expected:
        about = next(builds)
        assert about["reason"] == reason
        assert about["function"].endswith("<locals>.read")


def test_a_notebook_that_redefines_a_helper(worker, peer):
    cell = peer(worker)
    cell("""
        import logging
        said = []
        logging.getLogger("bridge").setLevel("INFO")
        logging.getLogger("bridge").addFilter(lambda record: said.append(record.getMessage()))
        def preprocess(number): return number + 1
        @bridge.memoize(client=client)
        def load(): return preprocess(SIZE)
        SIZE = 1
    """)
    assert cell("load()") == 2
    assert cell("def preprocess(number):\n    # The same\n    return number + 1\nload()") == 2
    assert cell("def preprocess(number): return number + 10\nload()") == 11
    assert cell("SIZE = 5; load()") == 15
    assert cell("SIZE = 1; load()") == 11
    assert cell("said[1:]") == [
        "Building __main__.load: `preprocess` changed",
        "Building __main__.load: `SIZE` changed",
    ]


@pytest.mark.parametrize(
    ("setting", "reading", "name"),
    [("rank = {}", "rank", "`rank`"), ("os.environ['RANK'] = '{}'", "os.getenv('RANK')", "$RANK")],
)
@pytest.mark.parametrize(
    "call", ["client.get_or_put('x', build{})", "bridge.memoize(build, client=client{})()"]
)
def test_copies_that_differ_only_in_a_rank_are_warned_of(
    worker, peer, setting, reading, name, call
):
    ranks = [peer(worker) for _ in range(2)]
    for number, rank in enumerate(ranks):
        rank(WARNINGS)
        rank(f"{setting.format(number)}\ndef build(): return str({reading}) and os.getpid()")
    first, (second,) = (rank(f"warned(lambda: {call.format('')})") for rank in ranks)
    assert first == []
    assert f"only because they differ in {name}" in second and "`ignore`" in second
    ignoring = call.format(f", ignore={name.strip('`$')!r}")
    assert [rank(ignoring) for rank in ranks] == [ranks[0].pid] * 2


def test_other_code_or_other_arguments_are_not_warned_of(worker, peer):
    for number in range(2):
        other = peer(worker)
        other(WARNINGS)
        assert other(f"warned(lambda: client.get_or_put('x', lambda: {number}))") == []
        assert other(f"warned(lambda: bridge.memoize(lambda n: n, client=client)({number}))") == []


def test_a_value_whose_variable_another_thread_replaces_is_not_stored(worker, peer):
    other = peer(worker)
    other(WARNINGS)
    (said,) = other("""
        size = 1
        def build():
            client.put(1, name="begun")
            client.lookup("changed")
            return size
        def change():
            global size
            client.lookup("begun")
            size = 2
            client.put(1, name="changed")
        threading.Thread(target=change).start()
        warned(lambda: client.get_or_put("x", build))
    """)
    assert "`size` changed while it was built" in said
    assert other("size = 1; client.get_or_put('x', build)") == 1


def test_ls_shows_each_values_function_age_and_last_use(attached, worker, once):
    def vectors():
        return [1]

    attached.get_or_put("model", vectors)
    attached.cache("c").get_or_put(("train", 7), vectors)
    once(vectors)()
    command = "ls", "--endpoint", worker.endpoint
    text = cli(*command, env=os.environ | {"COLUMNS": "250"}).stdout
    assert re.search(r"BUILT +FUNCTION +TYPE +SIZE +SHARED +AGE +LAST USE", text)
    for label in ("model", r'c\[\["train",7\]\]', r"call \w{8}"):
        assert re.search(rf"^{label} +\S+\.vectors .* ago$", text, re.MULTILINE), text
    listed = json.loads(cli(*command, "--built", "--json").stdout)
    assert len(listed) == 3
    assert all(0 <= own["unused_s"] < 120 and 0 < own["age_s"] < 120 for own in listed)


def test_one_variable_bypasses_all_reuse(attached, worker, monkeypatch, stack, reasons):
    def build():
        return os.urandom(8)

    def calls(client):
        yield client.get_or_put("x", build)
        yield client.cache("c").get_or_put("x", build)
        yield bridge.memoize(build, client=client)()

    stored = list(calls(attached))
    reasons()
    monkeypatch.setenv("BRIDGE_REUSE", "0")
    bypassing = stack.enter_context(bridge.connect(worker.endpoint))
    assert len({*stored, *calls(bypassing), *calls(bypassing)}) == 9
    assert reasons() == ["reuse is switched off"] * 6
    assert list(calls(attached)) == stored
