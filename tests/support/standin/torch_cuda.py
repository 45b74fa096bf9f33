"""Gives PyTorch's CPU build the stand-in as its GPU.

A tensor is on that GPU if its address is. Only `torch.cuda` and the device that a tensor reports
are replaced, so views, modules, pickling and both sides of the DLPack stream protocol are
PyTorch's own code. There are no kernels.
"""

import threading
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_void_p

import numpy as np
import torch
from torch.utils._device import _device_constructors

from tests.support.gpu_kits import RawKit, inside

kit = RawKit(True)


class _Thread(threading.local):
    def __init__(self):
        self.ordinal, self.streams = 0, {}


_thread = _Thread()


def _ordinal(device):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return _thread.ordinal if index is None else index


def set_device(device):
    """As in CUDA 12 and later, that creates its context."""
    _thread.ordinal = _ordinal(device)
    kit.select(_thread.ordinal)


@contextmanager
def device(wanted):
    before = _thread.ordinal
    set_device(wanted)
    yield
    if before != _thread.ordinal:
        set_device(before)


class Stream:
    """The default stream does not wait for it."""

    def __init__(self, stream_id=None, device_index=None, device_type=1):
        if stream_id is None:
            kit.call("create", byref(handle := c_void_p()), 1)
            stream_id = handle.value
        self.cuda_stream, self.device_index = stream_id, _ordinal(device_index)

    def __eq__(self, other):
        return vars(self) == vars(other)

    def wait_event(self, event):
        kit.call("wait", self.cuda_stream, event.handle, 0)


class Event:
    def record(self, stream):
        self.handle = kit.event_on(stream.cuda_stream)


def current_stream(device=None):
    return _thread.streams.get(_ordinal(device)) or Stream(0, device)


def set_stream(wanted):
    set_device(wanted.device_index)
    _thread.streams[wanted.device_index] = wanted


@contextmanager
def stream(wanted):
    before = current_stream()
    set_stream(wanted)
    yield
    set_stream(before)


def _gpu_of(x):
    has_address = getattr(x, "layout", torch.strided) is torch.strided
    return kit.driver.standin_device_of(c_size_t(x.data_ptr())) if has_address else -1


def _device_property(base):
    return property(
        lambda x: torch.device("cuda", n) if (n := _gpu_of(x)) >= 0 else base.__get__(x)
    )


def _giving(to_dlpack):
    def on_its_device(x, **options):
        capsule = to_dlpack(x, **options)
        if (ordinal := _gpu_of(x)) >= 0:
            inside(capsule)[0].device_type, inside(capsule)[0].device_id = 2, ordinal
        return capsule

    return on_its_device


def _taking(capsule, from_dlpack=torch._C._from_dlpack):
    inside(capsule)[0].device_type, inside(capsule)[0].device_id = 1, 0
    return from_dlpack(capsule)


def _cuda(x):
    if x.is_cuda:
        return x
    data = kit.array(x.detach().contiguous().reshape(-1).view(torch.uint8).numpy())
    return torch.from_dlpack(data).view(x.dtype).reshape(x.shape)


def _cpu(x):
    if not x.is_cuda:
        return x
    span = 1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
    data = np.empty(span * x.element_size(), np.uint8)
    kit.call("download", data.ctypes.data, x.data_ptr(), data.size, current_stream().cuda_stream)
    return torch.from_numpy(data).view(x.dtype).as_strided(x.shape, x.stride())


def _clone(x, **options):
    return _cuda(_cpu(x)) if x.is_cuda else torch._C.TensorBase.clone(x, **options)


def _making(make):
    def on_any_device(*arguments, device=None, **options):
        if device is None or torch.device(device).type != "cuda":
            return make(*arguments, device=device, **options)
        x = make(*arguments, **options)
        return _cuda(x) if x.numel() else x

    return on_any_device


vars(torch.cuda).update(
    {own.__name__: own for own in (set_device, device, current_stream, set_stream, stream)},
    Stream=Stream,
    ExternalStream=Stream,
    Event=Event,
    default_stream=lambda: Stream(0),
    current_device=lambda: _thread.ordinal,
    device_count=lambda: 2,
    is_available=lambda: True,
    is_initialized=lambda: True,
)
torch.Tensor.device = _device_property(torch._C.TensorBase.device)
torch.UntypedStorage.device = _device_property(torch._C.StorageBase.device)
torch.Tensor.is_cuda = property(lambda x: x.device.type == "cuda")
torch.Tensor.is_cpu = property(lambda x: x.device.type == "cpu")
torch.Tensor.cuda, torch.Tensor.cpu = _cuda, _cpu
torch.Tensor.clone = _clone
_device_constructors()  # which remembers the functions that `with torch.device` applies to
torch.empty, torch.zeros = _making(torch.empty), _making(torch.zeros)
torch._C._to_dlpack = _giving(torch._C._to_dlpack)
torch._C._to_dlpack_versioned = _giving(torch._C._to_dlpack_versioned)
torch._C._from_dlpack = _taking
