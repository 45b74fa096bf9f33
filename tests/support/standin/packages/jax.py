"""As much of JAX as Bridge calls, on the stand-in, with the rules that XLA has on a GPU.

It computes on one stream, and names another when it imports a tensor. It calls a tensor's deleter
as soon as the array is dropped. It refuses to donate an array whose capsule is held. It destroys
its streams at exit.
"""

import atexit
import weakref
from contextlib import contextmanager
from ctypes import byref, c_void_p
from types import SimpleNamespace

import numpy as np

from tests.support.gpu_kits import RawArray, RawKit

__version_info__ = (0, 11, 0)

_kit = RawKit(True)
_compute, _for_imports = c_void_p(), c_void_p()
for _stream in (_compute, _for_imports):
    _kit.call("create", byref(_stream), 1)
    atexit.register(_kit.call, "destroy", _stream)


class _Device:
    platform, local_hardware_id = "gpu", 0


_DEVICE = _Device()


@contextmanager
def computing():
    """Gives a kit whose work is queued on the stream that JAX computes on."""
    kit = RawKit(True)
    kit._current = _compute.value
    yield kit


class Array:
    def __init__(self, raw):
        self.raw, self.dtype, self._capsules = raw, raw.ghost.dtype, weakref.WeakSet()

    def devices(self):
        return {_DEVICE}

    def __dlpack_device__(self):
        return self.raw.device

    def __dlpack__(self, stream=None, **options):
        _kit.call("wait", stream, _kit.event_on(_compute.value), 0)
        self._capsules.add(holder := _Holder(self.raw))
        return RawArray(np.asarray(holder), self.raw.device).__dlpack__(**options)

    def donate(self):
        if self._capsules:
            raise RuntimeError("Donation requested for buffer with external reference")

    def __add__(self, other):
        return self

    def block_until_ready(self):
        with computing() as kit:
            kit.synchronize()


class _Holder:
    def __init__(self, raw):
        self.raw, self.__array_interface__ = raw, raw.ghost.__array_interface__


def devices(backend):
    return [_DEVICE]


local_devices = devices


def device_put(values, device=None):
    _kit.select(0)
    with _kit.stream():
        return Array(_kit.array(values))


def from_dlpack(x):
    importer = RawKit(True)
    importer._current = _for_imports.value
    return Array(importer.open(x))


numpy = SimpleNamespace(from_dlpack=from_dlpack, uint8=np.uint8)
dtypes = SimpleNamespace(canonicalize_dtype=np.dtype)
