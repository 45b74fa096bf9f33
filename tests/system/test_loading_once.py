"""`memoize` in the programs that people run it in, as they are edited and started again."""

import os
import socket
import subprocess
import sys
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import pytest
from jupyter_client.manager import start_new_kernel

from tests.support.common import eventually
from tests.support.processes import Peer

pytestmark = pytest.mark.slow

LOAD = """
import os
import numpy as np
import bridge

def preprocess(number):
    return number + 1

@bridge.memoize
def load(path):
    with open(path) as file:
        return np.full(1 << 20, preprocess(int(file.read()))), os.getpid()
"""
WSGI = """
model, builder = load("data.txt")
open(f"ready-{os.getpid()}", "w").close()

def application(_, start_response):
    start_response("200 OK", [])
    return [f"{model[-1]} {builder}".encode()]
"""
STREAMLIT = """
import streamlit as st

model, builder = load("data.txt")
model += st.number_input("Add", 0, 9)
st.text(f"{model[-1]} {builder}")
"""


@pytest.fixture(autouse=True)
def _in_a_project(worker, tmp_path, monkeypatch):
    monkeypatch.setenv("BRIDGE_ENDPOINT", worker.endpoint)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # Python misses an edit within a second
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / ".ipython"))
    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", str(tmp_path / ".jupyter"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data.txt").write_text("1")


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


@contextmanager
def gunicorn(folder):
    """Gives a function that asks it, once each of its three processes has the model."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "gunicorn", "--workers", "3", "--log-level", "error"]
        command += ["--bind", f"fd://{listener.fileno()}", "app"]

        def ask():
            with closing(HTTPConnection(*listener.getsockname(), timeout=60)) as connection:
                connection.request("GET", "/")
                return connection.getresponse().read().decode()

        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as server:
            try:
                eventually(lambda: len(list(folder.glob("ready-*"))) == 3, 60)
                for mark in folder.glob("ready-*"):
                    mark.unlink()
                yield lambda: {ask() for _ in range(30)}
            finally:
                server.terminate()


def test_gunicorn(tmp_path, attached):
    (app := tmp_path / "app.py").write_text(LOAD + WSGI)
    with gunicorn(tmp_path) as answers:
        (first,) = answers()
    edit(app, "def preprocess", "# A comment\ndef preprocess")
    with gunicorn(tmp_path) as old_answers:
        assert old_answers() == {first}
        edit(app, "+ 1", "+ 5")
        with gunicorn(tmp_path) as new_answers:
            (second,) = new_answers()
            assert old_answers() == {first}
            assert attached.stats().used_bytes >> 20 == 16
    assert (first.split()[0], second.split()[0]) == ("2", "6")
    assert attached.cache("memoize/app.load").stats().misses == 2


def test_a_jupyter_kernel_that_is_restarted(tmp_path, stack):
    manager, kernel = start_new_kernel(env=dict(os.environ))
    stack.callback(manager.shutdown_kernel, now=True)
    stack.callback(kernel.stop_channels)

    def run(cell=""):
        wanted = {"result": "int(model[-1]), builder"}
        code = f"{cell}\nmodel, builder = load('data.txt')"
        reply = kernel.execute_interactive(code, user_expressions=wanted, timeout=60)["content"]
        assert reply["status"] == "ok", reply
        return reply["user_expressions"]["result"]["data"]["text/plain"]

    first = run(LOAD)
    redefined = run("def preprocess(number): return number * 10")
    assert first.startswith("(2,") and redefined.startswith("(10,")
    manager.restart_kernel()
    kernel.wait_for_ready(60)
    assert run(f"unrelated = 1\n{LOAD}") == first
    assert run("def preprocess(number):\n    return number * 10") == redefined
    (tmp_path / "data.txt").write_text("3")
    assert run().startswith("(30,")


def test_streamlit(tmp_path, stack):
    (script := tmp_path / "page.py").write_text(LOAD + STREAMLIT)
    servers = [stack.enter_context(Peer()) for _ in range(2)]
    for server in servers:
        server(f"""
            from streamlit.testing.v1 import AppTest
            def visit(added=0):
                page = AppTest.from_file({str(script)!r}, default_timeout=60).run()
                page.number_input[0].set_value(added).run()
                assert not page.exception, page.exception
                return [*map(int, page.text[0].value.split())]
        """)
    first, second = servers
    assert first("visit(3), visit()") == ([5, first.pid], [2, first.pid])
    assert second("visit()") == [2, first.pid]
    edit(script, "+ 1", "+ 7")
    assert second("visit()") == first("visit()") == [8, second.pid]
