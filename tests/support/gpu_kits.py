"""What the scenarios do on a GPU, in each framework. This runs in the tests' peer processes.

Work is queued through the driver itself, so the same scenario runs on a real GPU and on the
stand-in, which has no kernels.
"""

import ctypes
import threading
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_void_p
from importlib import import_module
from types import SimpleNamespace

import numpy as np

_LIBC = ctypes.CDLL(None)
_HOLD_AT_MOST_S = 60
_CALLS = {
    "create": ("cuStreamCreate", "hipStreamCreateWithFlags"),
    "destroy": ("cuStreamDestroy_v2", "hipStreamDestroy"),
    "event": ("cuEventCreate", "hipEventCreateWithFlags"),
    "record": ("cuEventRecord", "hipEventRecord"),
    "wait": ("cuStreamWaitEvent", "hipStreamWaitEvent"),
    "query": ("cuStreamQuery", "hipStreamQuery"),
    "synchronize": ("cuStreamSynchronize", "hipStreamSynchronize"),
    "launch": ("cuLaunchHostFunc", "hipLaunchHostFunc"),
    "alloc": ("cuMemAlloc_v2", "hipMalloc"),
    "fill": ("cuMemsetD8Async", "hipMemsetD8Async"),
    "upload": ("cuMemcpyHtoDAsync_v2", "hipMemcpyHtoDAsync"),
    "download": ("cuMemcpyDtoHAsync_v2", "hipMemcpyDtoHAsync"),
    "copy": ("cuMemcpyDtoDAsync_v2", "hipMemcpyDtoDAsync"),
}


def attempt(call, *arguments, **options):
    """The error's public class and its text, or None."""
    try:
        call(*arguments, **options)
    except Exception as error:
        import bridge

        kinds = [kind.__name__ for kind in type(error).__mro__]
        name = next((kind for kind in kinds if kind in bridge.__all__), kinds[0])
        return name + "+TimeoutError" * ("TimeoutError" in kinds), str(error)
    return None


def _ghost(address, shape, dtype, strides, owner=None):
    """An array for NumPy's indexing, over memory that the host must never touch."""
    interface = {"data": (address or 8, False), "shape": shape, "strides": strides, "version": 3}
    interface["typestr"] = np.dtype(dtype).str
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


class Kit:
    """Subclasses give `array`, `open`, `ghost`, `stream` and `current`."""

    def __init__(self, is_cuda):
        self.is_cuda = is_cuda
        self.name = "cuda:0" if is_cuda else "rocm:0"
        self.driver = ctypes.CDLL("libcuda.so.1" if is_cuda else "libamdhip64.so.7")
        self._holds = []
        self.select(0)

    def select(self, ordinal):
        self.ordinal = ordinal
        if self.is_cuda:
            context = c_void_p()
            assert self.driver.cuInit(0) == 0
            assert self.driver.cuDevicePrimaryCtxRetain(byref(context), ordinal) == 0
            assert self.driver.cuCtxSetCurrent(context) == 0
        else:
            assert self.driver.hipSetDevice(ordinal) == 0

    def status(self, call, *arguments):
        arguments = (c_size_t(a) if isinstance(a, int) else a for a in arguments)
        return getattr(self.driver, _CALLS[call][not self.is_cuda])(*arguments)

    def call(self, call, *arguments):
        assert (status := self.status(call, *arguments)) == 0, f"{call} gave {status}"

    def event_on(self, stream):
        self.call("event", byref(event := c_void_p()), 2)
        self.call("record", event, stream)
        return event

    def hold(self):
        """Stops the current stream at this point until `release`."""
        semaphore = ctypes.create_string_buffer(64)
        _LIBC.sem_init(semaphore, 0, 0)
        timer = threading.Timer(_HOLD_AT_MOST_S, _LIBC.sem_post, [semaphore])
        timer.daemon = True
        timer.start()
        self._holds.append(semaphore)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(semaphore))  # a stream may wait on it at exit
        self._run(_LIBC.sem_wait, semaphore)

    def _run(self, function, argument):
        """On a real GPU it is a host function, which may hold up those of other streams."""
        if hasattr(self.driver, "standin_kernel"):
            assert self.driver.standin_kernel(c_void_p(self.current()), function, argument) == 0
        else:
            self.call("launch", self.current(), function, argument)

    def release(self):
        while self._holds:
            _LIBC.sem_post(self._holds.pop())

    def delay(self, seconds):
        self._run(_LIBC.usleep, c_size_t(int(seconds * 1e6)))

    def is_busy(self):
        return self.status("query", self.current()) != 0

    def synchronize(self):
        self.call("synchronize", self.current())

    def address(self, x):
        return self.ghost(x).ctypes.data

    def fill(self, x, byte):
        """Of a contiguous array. Like `copy`, it is only queued."""
        self.call("fill", self.address(x), byte, self.ghost(x).nbytes, self.current())

    def copy(self, to, source):
        size = self.ghost(to).nbytes
        self.call("copy", self.address(to), self.address(source), size, self.current())

    def read(self, x):
        ghost = self.ghost(x)
        if not ghost.size:
            return np.empty(ghost.shape, ghost.dtype)
        low, high = np.lib.array_utils.byte_bounds(ghost)
        host = np.empty(high - low, np.uint8)
        self.call("download", host.ctypes.data, low, host.size, self.current())
        self.synchronize()
        return np.ndarray(ghost.shape, ghost.dtype, host, ghost.ctypes.data - low, ghost.strides)

    def bytes_in(self, x):
        return np.unique(self.read(x).view(np.uint8)).tolist()

    def export(self, client, x, **options):
        return client.to_dlpack(x, **options)


class CupyKit(Kit):
    def __init__(self):
        import cupy

        self.cupy = cupy
        super().__init__(not cupy.cuda.runtime.is_hip)

    def array(self, values):
        x = self.cupy.asarray(values)
        self.synchronize()
        return x

    def open(self, view):
        return view if isinstance(view, self.cupy.ndarray) else view.cupy()

    def ghost(self, x):
        return _ghost(x.data.ptr, x.shape, x.dtype, x.strides)

    def stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def stream_object(self):
        return self.cupy.cuda.get_current_stream()

    def current(self):
        return self.stream_object().ptr


class TorchKit(Kit):
    def __init__(self):
        import torch

        self.torch = torch
        torch.zeros(1, device="cuda")
        super().__init__(torch.version.hip is None)

    def array(self, values):
        x = self.torch.from_numpy(values).cuda()
        self.synchronize()
        return x

    def open(self, view):
        return view.torch() if hasattr(view, "torch") else self.torch.from_dlpack(view)

    def ghost(self, x):
        strides = tuple(step * x.element_size() for step in x.stride())
        return _ghost(x.data_ptr(), tuple(x.shape), str(x.dtype).removeprefix("torch."), strides)

    def stream(self):
        return self.torch.cuda.stream(self.torch.cuda.Stream())

    def stream_object(self):
        return self.torch.cuda.current_stream()

    def current(self):
        return self.stream_object().cuda_stream


class _Tensor(ctypes.Structure):
    _fields_ = [
        ("data", c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
    ]


def inside(capsule):
    """A capsule's tensor, and its flags if it has any."""
    versioned = "versioned" in repr(capsule)
    get = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)
    pointer = get(("PyCapsule_GetPointer", ctypes.pythonapi))(
        capsule, b"dltensor_versioned" if versioned else b"dltensor"
    )
    flags = ctypes.c_uint64.from_address(pointer + 24).value if versioned else None
    return _Tensor.from_address(pointer + 32 * versioned), flags


class RawArray:
    """The array of a framework that Bridge knows nothing about."""

    def __init__(self, ghost, device):
        self.ghost, self.device = ghost, device

    def __getitem__(self, index):
        return RawArray(self.ghost[(*np.index_exp[index], ...)], self.device)

    @property
    def T(self):
        return RawArray(self.ghost.T, self.device)

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, stream=None, **options):
        capsule = self.ghost.__dlpack__(**options)
        tensor, _ = inside(capsule)
        tensor.device_type, tensor.device_id = self.device
        return capsule


class _Allocation:
    """From a caching allocator: the next array of its size gets its memory, on any stream."""

    def __init__(self, kit, size):
        self._cache = kit.cache.setdefault((kit.ordinal, size), [])
        if not self._cache:
            kit.call("alloc", byref(pointer := c_void_p()), max(size, 1))
            self._cache.append(pointer.value)
        self.address = self._cache.pop()

    def __del__(self):
        self._cache.append(self.address)


class RawKit(Kit):
    def __init__(self, is_cuda):
        super().__init__(is_cuda)
        self._current, self.cache = 0, {}

    def array(self, values):
        values = np.asarray(values, order="C")
        memory = _Allocation(self, values.nbytes)
        self.call("upload", memory.address, values.ctypes.data, values.nbytes, self.current())
        self.synchronize()
        ghost = _ghost(memory.address, values.shape, values.dtype, None, memory)
        return RawArray(ghost, (2 if self.is_cuda else 10, self.ordinal))

    def open(self, view):
        stream = self.current() or (1 if self.is_cuda else 0)
        capsule = view.__dlpack__(stream=stream, max_version=(1, 0))
        tensor, _ = inside(capsule)
        device, tensor.device_type, tensor.device_id = (tensor.device_type, tensor.device_id), 1, 0
        assert device == view.__dlpack_device__() and device[0] != 1
        ghost = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))
        return RawArray(
            _ghost(ghost.ctypes.data, ghost.shape, ghost.dtype, ghost.strides, ghost), device
        )

    def ghost(self, x):
        return x.ghost

    @contextmanager
    def stream(self):
        stream, before = c_void_p(), self._current
        self.call("create", byref(stream), 1)
        self._current = stream.value
        try:
            yield
        finally:
            self._current = before

    def current(self):
        return self._current

    stream_object = current

    def export(self, client, x, **options):
        return client.to_dlpack(x, **{"stream": self.current(), **options})


def make(name):
    if name in ("cuda", "hip"):
        return RawKit(name == "cuda")
    if name == "torch-on-cuda":
        import_module("tests.support.standin.torch_cuda")
    return TorchKit() if name.startswith("torch") else CupyKit()
