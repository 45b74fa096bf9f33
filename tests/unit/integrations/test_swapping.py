"""A module that moves to a new version under traffic runs each request on one version."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from bridge.integrations.torch import load_module, put_module


class Versioned(nn.Module):
    """Each call gives the versions that it has seen."""

    def __init__(self, version):
        super().__init__()
        self.version = version
        self.layers = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(3))
        for weight in self.parameters():
            nn.init.constant_(weight, version)

    def forward(self):
        seen = {self.version}
        for layer in self.layers:
            time.sleep(0.0005)
            seen.add(layer(torch.ones(1)).item())
        return seen

    @torch.no_grad()
    def generate(self):
        return {self.version} | self() | self()

    def wait(self, has_begun, may_end):
        has_begun.set()
        may_end.wait()

    def reload(self, client):
        load_module(client, self, "model")


@pytest.mark.parametrize("method", ["__call__", "forward", "generate"])
def test_no_request_sees_two_versions(attached, method):
    live, is_over, answers = Versioned(0), threading.Event(), []

    def serve(request):
        while not is_over.is_set():
            answers.append(request())

    with ThreadPoolExecutor(4) as pool:
        servers = [pool.submit(serve, getattr(live, method)) for _ in range(4)]
        try:
            for version in range(1, 21):
                load_module(attached, live, put_module(attached, Versioned(version)))
                while not any({version} & seen for seen in answers[-4:]):
                    time.sleep(0.001)
                    assert not any(server.done() for server in servers)
        finally:
            is_over.set()
    assert [seen for seen in answers if len(seen) > 1] == []
    assert "__getattribute__" not in vars(nn.Module)


def test_a_request_that_does_not_end_leaves_the_module_as_it_was(attached):
    live, has_begun, may_end = Versioned(0), threading.Event(), threading.Event()
    ref = put_module(attached, Versioned(1))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(live.wait, has_begun, may_end)
        has_begun.wait()
        try:
            with pytest.raises(TimeoutError, match="another thread"):
                load_module(attached, live, ref, timeout_s=0.05)
            assert live() == {0}
            assert load_module(attached, Versioned(0), ref)() == {1}
        finally:
            may_end.set()


def test_a_modules_own_method_may_load_it_on_several_threads(attached):
    put_module(attached, Versioned(1), "model")
    live = Versioned(0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(live.reload, [attached] * 40))
    assert live() == {1}
