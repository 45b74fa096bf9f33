"""The ways to get an array to another process that are compared.

Plasma runs under another interpreter, which has NumPy 1 and pyarrow 11, so each system
imports what it needs for itself.
"""

import ctypes
import mmap
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from multiprocessing import shared_memory
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import isolated

Array = Any
LARGEST = 64 << 20


def touch(array: Array) -> int:
    """Read one byte of every page, and return the producer's stamp."""
    array[::4096].sum()
    return int(array[0])


def fill(target: Array, source: Array, in_place: bool) -> None:
    """In place, the producer would have computed into `target`, so only its stamp is written."""
    if in_place:
        target[0] = source[0]
    else:
        target[:] = source


class System:
    """One end of a hand-off. The producer's has `send` and `finish`, the consumer's `receive`."""

    allocates = False  # whether a producer can write straight into it

    def __init__(self, directory: str, pipe: Connection, producer: bool) -> None:
        self.directory, self.pipe, self.producer = directory, pipe, producer
        self.open()

    @staticmethod
    @contextmanager
    def service(directory: str) -> Iterator[None]:
        yield

    def open(self) -> None:
        pass

    def send(self, source: Array, in_place: bool) -> None:
        raise NotImplementedError

    def receive(self) -> int:
        raise NotImplementedError

    def acknowledgement(self) -> int:
        """Waits for the stamp that the consumer has read."""
        return self.pipe.recv_bytes()[0]

    def finish(self) -> None:
        pass


class Floor(System):
    """Memory that both sides have mapped already, and a pipe. No table, no types, no safety."""

    allocates = True

    @staticmethod
    @contextmanager
    def service(directory: str) -> Iterator[None]:
        with open(path := f"/dev/shm/{os.path.basename(directory)}", "xb") as file:
            file.truncate(LARGEST)
        try:
            yield
        finally:
            os.unlink(path)

    def open(self) -> None:
        with open(f"/dev/shm/{os.path.basename(self.directory)}", "r+b") as file:
            self.memory = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)

    def send(self, source: Array, in_place: bool) -> None:
        fill(self.memory[: source.size], source, in_place)
        self.pipe.send_bytes(source.size.to_bytes(8, "big"))

    def receive(self) -> int:
        return touch(self.memory[: int.from_bytes(self.pipe.recv_bytes(), "big")])


class Pickle(System):
    def send(self, source: Array, in_place: bool) -> None:
        self.pipe.send(source)

    def receive(self) -> int:
        return touch(self.pipe.recv())


class SharedMemory(System):
    """A new `multiprocessing.shared_memory` segment for each array."""

    allocates = True

    def send(self, source: Array, in_place: bool) -> None:
        self.segment = shared_memory.SharedMemory(create=True, size=source.size)
        fill(np.ndarray(source.size, np.uint8, self.segment.buf), source, in_place)
        self.pipe.send((self.segment.name, source.size))

    def receive(self) -> int:
        name, size = self.pipe.recv()
        segment = shared_memory.SharedMemory(name)
        stamp = touch(np.ndarray(size, np.uint8, segment.buf))
        segment.close()
        return stamp

    def finish(self) -> None:
        self.segment.close()
        self.segment.unlink()


class Torch(System):
    """`torch.multiprocessing`, which moves a tensor to shared memory as it is pickled."""

    def open(self) -> None:
        import torch

        torch.set_num_threads(1)
        self.from_numpy = torch.from_numpy

    def send(self, source: Array, in_place: bool) -> None:
        self.pipe.send(self.from_numpy(source))

    def receive(self) -> int:
        return touch(self.pipe.recv().numpy())


class Pyzmq(System):
    """One frame over ipc, with pyzmq's own copies switched off."""

    def open(self) -> None:
        import zmq

        self.socket: zmq.Socket[bytes] = zmq.Context().socket(zmq.PAIR)
        self.socket.linger = 0
        join = self.socket.bind if self.producer else self.socket.connect
        join(f"ipc://{self.directory}/zmq")

    def send(self, source: Array, in_place: bool) -> None:
        self.socket.send(source, copy=False)

    def receive(self) -> int:
        return touch(np.frombuffer(self.socket.recv(copy=False).buffer, np.uint8))


class Iceoryx2(System):
    """Publish and subscribe, with an event to wake the consumer."""

    allocates = True

    def open(self) -> None:
        import iceoryx2 as iox

        iox.set_log_level(iox.LogLevel.Error)
        self.node = iox.NodeBuilder.new().create(iox.ServiceType.Ipc)
        name = iox.ServiceName.new(os.path.basename(self.directory))
        samples = self.node.service_builder(name).publish_subscribe(iox.Slice[ctypes.c_uint8])
        samples = samples.max_subscribers(1).open_or_create()
        events = self.node.service_builder(name).event().open_or_create()
        if self.producer:
            self.port = samples.publisher_builder().initial_max_slice_len(LARGEST).create()
            self.events = events.notifier_builder().create()
        else:
            self.port = samples.subscriber_builder().create()
            self.events = events.listener_builder().create()

    def send(self, source: Array, in_place: bool) -> None:
        sample = self.port.loan_slice_uninit(source.size)
        fill(np.frombuffer(sample.payload().as_memory_view(), np.uint8), source, in_place)
        sample.assume_init().send()
        self.events.notify()

    def receive(self) -> int:
        while (sample := self.port.receive()) is None:
            self.events.blocking_wait()
        stamp = touch(np.frombuffer(sample.payload().as_memory_view(), np.uint8))
        sample.delete()
        return stamp


class Plasma(System):
    allocates = True

    @staticmethod
    @contextmanager
    def service(directory: str) -> Iterator[None]:
        import pyarrow

        server = os.path.join(pyarrow.__path__[0], "plasma-store-server")
        command = [server, "-m", str(2 << 30), "-s", f"{directory}/plasma"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as store:
            try:
                while store.poll() is None and not os.path.exists(command[-1]):
                    time.sleep(0.05)
                yield
            finally:
                store.terminate()

    def open(self) -> None:
        from pyarrow import plasma

        self.make_id = plasma.ObjectID
        self.client = plasma.connect(f"{self.directory}/plasma")

    def send(self, source: Array, in_place: bool) -> None:
        self.id = self.make_id(os.urandom(20))
        fill(np.frombuffer(self.client.create(self.id, source.size), np.uint8), source, in_place)
        self.client.seal(self.id)
        self.pipe.send_bytes(self.id.binary())

    def receive(self) -> int:
        (buffer,) = self.client.get_buffers([self.make_id(self.pipe.recv_bytes())])
        return touch(np.frombuffer(buffer, np.uint8))

    def finish(self) -> None:
        self.client.delete([self.id])


class Ray(System):
    """`ray.put`, and a call of an actor, which is how Ray passes a ref to another process."""

    @staticmethod
    @contextmanager
    def service(directory: str, memory_bytes: int = 2 << 30) -> Iterator[None]:
        isolated.require()
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", HOME=directory, RAY_TMPDIR=directory)
        # With no AMD driver, this package of the `amd` extra raises an error that stops Ray.
        Path(directory, "amdsmi.py").write_text("raise ImportError")
        sys.path.insert(0, directory)
        os.environ["PYTHONPATH"] = os.pathsep.join([directory, os.environ.get("PYTHONPATH", ".")])
        import ray

        options = {"include_dashboard": False, "log_to_driver": False, "logging_level": "error"}
        with ray.init("local", num_cpus=1, object_store_memory=memory_bytes, **options):
            yield

    def open(self) -> None:
        class Consumer:
            def receive(self, array: Array) -> int:
                return touch(array)

        if self.producer:
            self.ray = import_module("ray")
            self.consumer = self.ray.remote(Consumer).remote()
            self.ray.get(self.consumer.receive.remote(np.ones(1)))

    def send(self, source: Array, in_place: bool) -> None:
        self.answer = self.consumer.receive.remote(self.ray.put(source))

    def acknowledgement(self) -> int:
        return int(self.ray.get(self.answer))

    def finish(self) -> None:
        del self.answer

    def receive(self) -> int:
        return self.pipe.recv_bytes()[0]  # nothing comes, since the actor is the consumer


class Bridge(System):
    allocates = True
    reserve = 0

    @classmethod
    @contextmanager
    def service(cls, directory: str) -> Iterator[None]:
        import bridge

        with bridge.serve(f"ipc://{directory}/bridge", capacity="2GiB", reserve=cls.reserve):
            yield

    def open(self) -> None:
        import bridge

        self.unpack = bridge.Ref.unpack
        self.client = bridge.connect(f"ipc://{self.directory}/bridge")

    def place(self, source: Array, in_place: bool) -> Array:
        if not in_place:
            return source
        fill(target := self.client.empty(source.shape, "uint8"), source, in_place)
        return target

    def send(self, source: Array, in_place: bool) -> None:
        self.ref = self.client.to_dlpack(self.place(source, in_place))
        self.pipe.send_bytes(self.ref.pack())

    def receive(self) -> int:
        return touch(self.client.from_dlpack(self.unpack(self.pipe.recv_bytes())).numpy())

    def finish(self) -> None:
        self.client.close(self.ref)


class BridgeReserved(Bridge):
    reserve = 4 * LARGEST


class BridgeChannel(Bridge):
    """Items go through a channel, as iceoryx2's do, and only the acknowledgement by the pipe."""

    def open(self) -> None:
        super().open()
        self.channel = self.client.channel("hand-off", depth=4)

    def send(self, source: Array, in_place: bool) -> None:
        self.channel.send(self.place(source, in_place))

    def receive(self) -> int:
        return touch(self.channel.receive(None))

    def finish(self) -> None:
        pass


class BridgeTorch(Bridge):
    """The consumer opens it with `.torch()`."""

    def open(self) -> None:
        super().open()
        if not self.producer:
            import_module("torch").set_num_threads(1)

    def receive(self) -> int:
        return touch(self.client.from_dlpack(self.unpack(self.pipe.recv_bytes())).torch().numpy())


class BridgeWatched(Bridge):
    """With `bridge watch` receiving and printing every event, on the same cores."""

    flags: tuple[str, ...] = ()

    @classmethod
    @contextmanager
    def service(cls, directory: str) -> Iterator[None]:
        command = [sys.executable, "-m", "bridge", "watch", "--endpoint", f"{directory}/bridge"]
        command += cls.flags
        with (
            Bridge.service(directory),
            subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as watch,
        ):
            try:
                assert watch.stderr is not None and b"Watching" in watch.stderr.readline()
                yield
            finally:
                watch.terminate()


class BridgeMarked(BridgeWatched):
    """With every transfer's marks printed too."""

    flags = ("--with-marks",)


SYSTEMS = {
    system.__name__: system
    for system in (
        Floor,
        Bridge,
        BridgeReserved,
        BridgeChannel,
        BridgeTorch,
        BridgeWatched,
        BridgeMarked,
        Iceoryx2,
        Ray,
        Plasma,
        SharedMemory,
        Torch,
        Pyzmq,
        Pickle,
    )
}
