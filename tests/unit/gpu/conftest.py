import os
from collections import Counter
from functools import cache
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import pytest

import bridge
from tests.support.find_gpu import why_no_gpu
from tests.support.processes import Peer
from tests.support.standin import build, vendor


def require_gpu(framework):
    if reason := why_no_gpu(framework):
        pytest.skip(f"{framework} has no GPU here: {reason}")


@pytest.fixture(scope="session")
def standin_folder(tmp_path_factory):
    @cache
    def built(platform):
        if build.header_flags(platform) is None:
            pytest.skip(f"no {platform} headers: run `scripts/test --all`")
        build.build(platform, folder := tmp_path_factory.mktemp(platform))
        return folder

    return built


class Rig:
    """Starts workers and peers that have one kind of GPU. The tests' own process has none."""

    def __init__(self, stack, kit, environ, log):
        self._stack, self.kit, self._log = stack, kit, log
        self.environ = os.environ | environ
        self.is_real = log is None

    def serve(self, environ=(), **settings):
        with mock.patch.dict(os.environ, self.environ | dict(environ)):
            return self._stack.enter_context(bridge.serve(**{"capacity": "256MiB", **settings}))

    def peer(self, worker=None, environ=(), kit=True, **settings):
        """With `kit` and, given a worker, `client`."""
        process = self._stack.enter_context(Peer(env=self.environ | dict(environ)))
        process("import gc; from tests.support.gpu_kits import attempt, inside, make")
        if kit:
            process(f"kit = make({self.kit!r})")
        if worker:
            process(f"client = bridge.connect({worker.endpoint!r}, **{settings})")
        return process

    def connect(self, worker, **settings):
        return self._stack.enter_context(bridge.connect(worker.endpoint, **settings))

    def subscribe(self, worker, **options):
        return self._stack.enter_context(bridge.subscribe(worker.endpoint, **options))

    def log(self):
        return [line.split(" ", 1) for line in self._log.read_text().splitlines()]

    def calls(self, process):
        """What the stand-in has seen that process do."""
        return Counter(what for pid, what in self.log() if int(pid) == process.pid)


def _rig(name, stack, standin_folder, tmp_path):
    if name in ("cupy", "torch"):
        require_gpu(name)
        yield Rig(stack, name, {}, None)
        return
    with_cupy, is_cuda = name == "cupy-on-hip", name.endswith("cuda")
    if name == "torch-on-cuda" and not version("torch").endswith("+cpu"):
        pytest.skip("needs PyTorch's CPU build")
    if with_cupy and not vendor.cupy():
        pytest.skip("no ROCm build of CuPy: run `scripts/test --all`")
    if not is_cuda and Path("/dev/nvidiactl").exists():
        pytest.skip("the real CUDA driver would be chosen before the stand-in for HIP")
    (log := tmp_path / "driver.log").touch()
    environ = {
        "LD_LIBRARY_PATH": str(standin_folder("cuda" if is_cuda else "hip")),
        "STANDIN_LOG": str(log),
        "CUDA_VISIBLE_DEVICES": "0,1",
    }
    # CuPy makes some calls with the GIL held.
    with_vendor = {"PYTHONPATH": f"{os.environ['PYTHONPATH']}:{vendor.cupy()}"}
    environ |= with_vendor if with_cupy else {"STANDIN_GIL_FREE": "1"}
    yield (rig := Rig(stack, "cupy" if with_cupy else name, environ, log))
    stack.close()
    assert [what for _, what in rig.log() if what.startswith("VIOLATION")] == []


def _rigs(*names):
    params = [pytest.param(n, marks=[pytest.mark.gpu] * (n in ("cupy", "torch"))) for n in names]

    @pytest.fixture(params=params)
    def fixture(request, stack, standin_folder, tmp_path):
        yield from _rig(request.param, stack, standin_folder, tmp_path)

    return fixture


rig = _rigs("cuda", "cupy-on-hip", "cupy", "torch")
cupy_rig = _rigs("cupy-on-hip", "cupy")
hip_cupy_rig = _rigs("cupy-on-hip")
any_torch_rig = _rigs("torch-on-cuda", "torch")  # for what needs no kernels
standin_torch_rig = _rigs("torch-on-cuda")
tree_rig = _rigs("cupy-on-hip", "torch-on-cuda", "cupy", "torch")
real_rig = _rigs("cupy", "torch")
torch_rig = _rigs("torch")
standin = _rigs("cuda", "hip")  # for what needs injected faults, two devices or the driver's log
hip_standin = _rigs("hip")
one_standin = _rigs("cuda")  # the same, where the spelling cannot matter
