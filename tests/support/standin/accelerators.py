"""Stand-ins for what lies under each vendor's Python package, which runs as it is.

`python -m tests.support.standin.accelerators top --once` runs the command on them. Of each vendor's
two devices, the second lacks most readings, and a third fails altogether.
"""

import ctypes
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

GiB = 1 << 30
GONE = 0x3FFFFFF0  # no process's pid
_MISMATCHED = (
    "STANDIN_MISMATCHED" in os.environ
)  # NVIDIA's and AMD's libraries are of other versions
_BEGAN = time.monotonic_ns()


def _elapsed_us():
    return (time.monotonic_ns() - _BEGAN) // 1000


def _fill(target, **fields):
    for name, value in fields.items():
        setattr(getattr(target, "_obj", target), name, value)


def _number(handle):
    return ctypes.cast(handle, ctypes.c_void_p).value


def _list(count, items, values):
    _fill(count, value=len(values))
    for index, value in enumerate(values if items else ()):
        _fill(items[index], **value) if isinstance(value, dict) else items.__setitem__(index, value)


class _Library:
    """Its functions take `argtypes` as those of a real one do. None stands for success."""

    def __init__(self, functions, unsupported):
        self._functions, self._unsupported = functions, unsupported

    def __getattr__(self, name):
        if _MISMATCHED and name.startswith("amdsmi"):
            raise AttributeError(f"undefined symbol: {name}")
        function = getattr(self._functions, name, lambda *_: self._unsupported)
        return lambda *arguments: function(*arguments) or 0


class Nvml:
    NOT_SUPPORTED, INSUFFICIENT_SIZE, GPU_IS_LOST, VERSION_MISMATCH = 3, 7, 15, 18

    def nvmlInitWithFlags(self, flags):
        return self.VERSION_MISMATCH * _MISMATCHED

    def nvmlDeviceGetCount_v2(self, count):
        _fill(count, value=3)

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        ctypes.cast(handle, ctypes.POINTER(ctypes.c_void_p))[0] = index.value + 1
        return self.GPU_IS_LOST * (index.value == 2)

    def nvmlDeviceGetName(self, handle, name, size):
        name.value = b"NVIDIA [bold]H100"

    def _answer(self, handle, target, **fields):
        return _fill(target, **fields) if _number(handle) == 1 else self.NOT_SUPPORTED

    def nvmlDeviceGetUtilizationRates(self, handle, rates):
        return self._answer(handle, rates, gpu=75, memory=10)

    def nvmlDeviceGetMemoryInfo(self, handle, memory):
        _fill(memory, total=80 * GiB, used=20 * GiB, free=60 * GiB)

    def nvmlDeviceGetMemoryInfo_v2(self, handle, memory):
        sizes = {"total": 80, "reserved": 1, "used": 19, "free": 60}
        return self._answer(handle, memory, **{key: n * GiB for key, n in sizes.items()})

    def nvmlDeviceGetTemperature(self, handle, sensor, celsius):
        return self._answer(handle, celsius, value=61)

    def nvmlDeviceGetPowerUsage(self, handle, milliwatts):
        return self._answer(handle, milliwatts, value=312_500)

    def nvmlDeviceGetComputeRunningProcesses_v3(self, handle, count, items):
        if _number(handle) != 1:
            return self.NOT_SUPPORTED
        _list(count, items, [{"pid": pid, "usedGpuMemory": GiB} for pid in (os.getpid(), GONE)])
        return self.INSUFFICIENT_SIZE * (items is None)

    def nvmlDeviceGetProcessUtilization(self, handle, items, count, since):
        samples = [{"pid": os.getpid(), "timeStamp": t, "smUtil": u} for t, u in ((9, 70), (1, 5))]
        _list(count, items, samples)
        return self.INSUFFICIENT_SIZE * (items is None)


class AmdSmi:
    NOT_SUPPORTED, HOTSPOT, NO_VALUE = 2, 1, 0xFFFF

    def amdsmi_init(self, flags):
        pass

    def amdsmi_get_socket_handles(self, count, items):
        _list(count, items, [1])

    def amdsmi_get_processor_handles(self, socket, count, items):
        _list(count, items, [1, 2, 3])

    def amdsmi_get_gpu_asic_info(self, handle, info):
        _fill(info, market_name=b"Instinct MI300X")
        return self.NOT_SUPPORTED * (handle.value == 3)

    def amdsmi_get_gpu_activity(self, handle, usage):
        _fill(usage, gfx_activity=40 if handle.value == 1 else self.NO_VALUE)

    def amdsmi_get_gpu_vram_usage(self, handle, usage):
        _fill(usage, vram_total=192 << 10, vram_used=3 << 10)

    def amdsmi_get_temp_metric(self, handle, sensor, metric, celsius):
        _fill(celsius, value=55)
        return self.NOT_SUPPORTED * ((handle.value, sensor) != (1, self.HOTSPOT))

    def amdsmi_get_power_info(self, handle, power):
        average = 420 if handle.value == 1 else self.NO_VALUE
        _fill(power, current_socket_power=self.NO_VALUE, average_socket_power=average)

    def amdsmi_get_gpu_process_list(self, handle, count, items):
        _list(count, items, [{"pid": os.getpid()}] * (handle.value == 1))
        items[0].memory_usage.vram_mem = 2 * GiB
        items[0].engine_usage.gfx = _elapsed_us() * 250  # a quarter of the time


class Sysman:
    UNSUPPORTED = 0x78000003

    def zesInit(self, flags):
        pass

    def zesDriverGet(self, count, items):
        _list(count, items, [1])

    def zesDeviceGet(self, driver, count, items):
        _list(count, items, [1, 2, 3])

    def zesDeviceGetProperties(self, handle, properties):
        assert properties._obj.stype == 1
        properties._obj.core.name = b"Intel Max 1550"
        return self.UNSUPPORTED * (handle.value == 3)

    def _parts(self, handle, count, items):
        _list(count, items, [1, 2] * (handle.value == 1))

    zesDeviceEnumEngineGroups = zesDeviceEnumMemoryModules = _parts
    zesDeviceEnumPowerDomains = zesDeviceEnumTemperatureSensors = _parts

    def zesEngineGetActivity(self, engine, stats):
        _fill(stats, activeTime=_elapsed_us() * engine.value * 3 // 10, timestamp=_elapsed_us())

    def zesMemoryGetState(self, module, state):
        _fill(state, size=64 * GiB, free=60 * GiB)

    def zesPowerGetProperties(self, domain, properties):
        _fill(properties, onSubdevice=domain.value == 1)

    def zesPowerGetEnergyCounter(self, domain, counter):
        _fill(counter, timestamp=(now := _elapsed_us()), energy=now * 150 * domain.value)

    def zesTemperatureGetState(self, sensor, celsius):
        _fill(celsius, value=40.0 + sensor.value)

    def zesDeviceProcessesGetState(self, handle, count, items):
        _list(count, items, [{"processId": os.getpid(), "memSize": 4 * GiB}] * (handle.value == 1))


def _libraries():
    load = ctypes.CDLL
    stand_ins = {
        "nvidia-ml": _Library(Nvml(), Nvml.NOT_SUPPORTED),
        "amd_smi": _Library(AmdSmi(), AmdSmi.NOT_SUPPORTED),
        "ze_loader": _Library(Sysman(), Sysman.UNSUPPORTED),
    }

    def load_or_stand_in(path, *arguments, **options):
        found = [library for name, library in stand_ins.items() if name in str(path)]
        return found[0] if found else load(path, *arguments, **options)

    ctypes.CDLL = load_or_stand_in


def _tpu():
    """One v3 chip, which has two cores, and its runtime's metrics service."""
    import grpc
    from tpu_info import device, metrics
    from tpu_info.proto import tpu_metric_service_pb2 as pb
    from tpu_info.proto import tpu_metric_service_pb2_grpc as rpc

    gauges = {
        "tpu.runtime.hbm.memory.total.bytes": [{"as_int": 16 * GiB}] * 2,
        "tpu.runtime.hbm.memory.usage.bytes": [{"as_int": 8 * GiB}, {"as_int": 0}],
        "tpu.runtime.tensorcore.dutycycle.percent": [{"as_double": 12.5}],
    }

    class Runtime(rpc.RuntimeMetricServiceServicer):
        def GetRuntimeMetric(self, request, context):
            found = [
                {"attribute": {"key": "device-id", "value": {"int_attr": index}}, "gauge": gauge}
                for index, gauge in enumerate(gauges[request.metric_name])
            ]
            return pb.MetricResponse(metric={"metrics": found})

    server = grpc.server(ThreadPoolExecutor(1))
    rpc.add_RuntimeMetricServiceServicer_to_server(Runtime(), server)
    port = server.add_secure_port("127.0.0.1:0", grpc.local_server_credentials())
    server.start()
    metrics.get_chip_usage.__defaults__ = (f"127.0.0.1:{port}",)
    device.get_local_chips = lambda: (device.TpuChip.V3, 1)
    device.get_chip_owners = lambda: {"/dev/accel0": os.getpid()}
    return server


def _runtime(pid, percents, sizes, error=""):
    cores = {str(core): {"neuroncore_utilization": value} for core, value in enumerate(percents)}
    held = {str(core): {"constants": size, "tensors": size} for core, size in enumerate(sizes)}
    used = {"usage_breakdown": {"neuroncore_memory_usage": held}}
    report = {
        "neuroncore_counters": {"neuroncores_in_use": cores, "error": ""},
        "memory_used": {"neuron_runtime_used_bytes": used, "error": ""},
    }
    return {"pid": pid, "error": error, "report": report}


def _neuron(directory):
    report = {
        "neuron_runtime_data": [
            _runtime(os.getpid(), [70.0, 0], [8 * GiB, 0]),
            _runtime(GONE, [45.0, 0], [1, 0]),
            _runtime(1, [0, 99.0], [0, GiB], "unreachable"),
            {"pid": 1, "report": None},
        ],
        "neuron_hardware_info": {
            "neuron_device_type": "trainium2",
            "logical_neuroncore_config": 2,
            "neuron_device_count": 1,
            "neuron_device_memory_size": 64 * GiB,
            "neuroncore_per_device_count": 2,
        },
    }
    script = Path(directory, "neuron-monitor")
    script.write_text(
        '#!/bin/sh\ngrep -q neuroncore_counters "$2" || exit 1\n'
        f"while echo '{json.dumps(report)}'; do sleep 0.2; done\n"
    )
    script.chmod(0o755)
    os.environ["PATH"] = f"{directory}:{os.environ['PATH']}"


if __name__ == "__main__":
    from bridge.cli import main

    with tempfile.TemporaryDirectory() as folder:
        runtime = _tpu()
        _neuron(folder)
        _libraries()
        sys.exit(main())
