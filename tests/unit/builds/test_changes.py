"""A program is run, changed and run again, each time in a new process."""

import json
import os
import subprocess
import sys
from textwrap import dedent

import pytest

from tests.unit.builds.changes import MUST_NOT, MUST_REBUILD

BEFORE = """\
import sys
sys.path.append(sys.path[0] + "/site-packages")
from harness import once, report
"""
HARNESS = """\
import functools, json, logging, os
import bridge

reasons = []
logging.getLogger("bridge").setLevel(logging.INFO)
logging.getLogger("bridge").addFilter(lambda record: reasons.append(record.getMessage()))
PLACE = os.path.dirname(__file__)
once = functools.partial(bridge.memoize, version=PLACE)

def report(call, plain):
    first, second = repr(call()), repr(call())
    built = [reason for reason in reasons if reason.startswith("Building")]
    print(json.dumps({"values": [first, second, repr(plain())], "reasons": built}))
"""
AFTER = {
    "memoize": """
stored = once(load, {options})
report(lambda: stored{arguments}, lambda: {call})
""",
    "get_or_put": """
import bridge
shared = bridge.connect()
plain = lambda: {call}
report(lambda: shared.get_or_put("x", plain, version=sys.path[0], {options}), plain)
""",
}


class Program:
    def __init__(self, folder, change, way, endpoint):
        self.folder = self.working_folder = folder
        self.arguments = []
        self.environ = os.environ | {"BRIDGE_ENDPOINT": endpoint}
        arguments = change.call.removeprefix("load")
        after = AFTER[way].format(options=change.options, call=change.call, arguments=arguments)
        files = {"harness.py": HARNESS, "main.py": change.program, **change.files}
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(dedent(text))
        self._after = after

    def run(self):
        """Gives the reasons for its builds. Its values must be those of the plain function."""
        script = self.folder / "run.py"
        script.write_text(BEFORE + (self.folder / "main.py").read_text() + self._after)
        ran = subprocess.run(
            [sys.executable, "-B", script, *self.arguments],
            cwd=self.working_folder,
            env=self.environ,
            capture_output=True,
            text=True,
        )
        assert ran.returncode == 0 and "Warning" not in ran.stderr, ran.stderr
        outcome = json.loads(ran.stdout)
        assert len(set(outcome["values"])) == 1, outcome
        return outcome["reasons"]

    def edit(self, what, *how):
        if what.startswith("$"):
            self.environ[what[1:]] = how[0]
        elif what == "argv":
            self.arguments = how
        elif what == "sh":
            subprocess.run(how[0], shell=True, check=True, cwd=self.folder)
        elif what == "cd":
            self.working_folder = self.folder / how[0]
        else:
            text = (self.folder / what).read_text()
            assert how[0] in text
            (self.folder / what).write_text(text.replace(*how))


@pytest.fixture(params=["memoize", pytest.param("get_or_put", marks=pytest.mark.slow)])
def program_for(request, tmp_path, module_worker):
    return lambda change: Program(tmp_path, change, request.param, module_worker.endpoint)


@pytest.mark.parametrize("name", MUST_REBUILD)
def test_it_is_built_again_after_a_change_of(program_for, name):
    change = MUST_REBUILD[name]
    program = program_for(change)
    assert program.run()
    assert program.run() == []
    program.edit(*change.edit)
    assert any(change.reason in reason for reason in program.run())


@pytest.mark.parametrize("name", MUST_NOT)
def test_it_is_reused_in_spite_of(program_for, name):
    change = MUST_NOT[name]
    program = program_for(change)
    reasons = program.run()
    assert len(reasons) == 1 + change.program.count("@once"), reasons
    program.edit(*change.edit)
    assert program.run() == []
