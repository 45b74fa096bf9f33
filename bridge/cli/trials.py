"""Hands a small array over in one framework, for `bridge doctor`.

`python -m bridge.cli.trials FRAMEWORK SETTINGS DEVICE...` ends its output with a JSON line.
"""

import json
import sys
import warnings
from importlib import import_module
from typing import Any

import msgspec

import bridge

FRAMEWORKS = ("numpy", "torch", "jax", "cupy", "pyarrow")
_HOST_ONLY = ("numpy", "pyarrow")
_VALUES = [1.0, 2.0, 3.0]


class Trial(msgspec.Struct):
    framework: str
    version: str | None
    device: str | None
    route: str | None
    why: str


def _make(name: str, module: Any, device: str) -> Any:
    ordinal = int(device.partition(":")[2] or 0)
    if name == "torch":
        return module.tensor(_VALUES, device="cpu" if device == "cpu" else f"cuda:{ordinal}")
    if name == "jax":
        place = module.devices("cpu" if device == "cpu" else "gpu")[ordinal]
        return module.device_put(import_module("numpy").float32(_VALUES), place)
    if name == "cupy":
        with module.cuda.Device(ordinal):
            return module.asarray(_VALUES)
    return module.array(_VALUES)


def _hand_over(client: "bridge.Client", name: str, x: Any) -> tuple[str, str]:
    if name == "pyarrow":
        ref = client.to_arrow(x, owner="doctor", ttl_s=60)
        found = client.from_arrow(ref, take=True).to_pylist()
    else:
        ref = client.to_dlpack(x, owner="doctor", ttl_s=60)
        found = getattr(client.from_dlpack(ref, take=True), name)().tolist()
    if found != _VALUES:
        raise RuntimeError(f"{_VALUES} came back as {found}")
    if name == "pyarrow":
        return ref.route, "one copy into the host arena, and none to import"
    arena = "host arena" if ref.device == "cpu" else "worker's arena on that GPU"
    return ref.route, f"one copy into the {arena}, or none from client.empty"


def _try(name: str, module: Any, device: str, settings: dict[str, Any]) -> tuple[str | None, str]:
    try:
        x = _make(name, module, device)
    except Exception as error:
        return None, f"cannot use this device: {_brief(error)}"
    try:
        with warnings.catch_warnings(record=True) as caught, bridge.connect(**settings) as client:
            warnings.simplefilter("always")
            route, why = _hand_over(client, name, x)
    except Exception as error:
        return None, f"{type(error).__name__}: {_brief(error)}"
    if fallbacks := [str(w.message) for w in caught if w.category is bridge.FallbackWarning]:
        return route, f"fallback: {fallbacks[0].partition('because ')[2]}"
    return route, why


def _brief(error: Exception) -> str:
    """The last line that says something. CuPy's errors end with a rule."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip("= ")]
    return lines[-1][:300] if lines else type(error).__name__


def main(name: str, settings_json: str, *devices: str) -> list[Trial]:
    try:
        module = import_module(name)
    except Exception as error:
        return [Trial(name, None, None, None, f"does not import: {_brief(error)}")]
    version, settings = str(module.__version__), json.loads(settings_json)
    places = devices[:1] if name in _HOST_ONLY else devices[1:] if name == "cupy" else devices
    trials = [Trial(name, version, d, *_try(name, module, d, settings)) for d in places]
    return trials or [Trial(name, version, None, None, "there is no GPU for it")]


if __name__ == "__main__":
    print("\n" + msgspec.json.encode(main(*sys.argv[1:])).decode())
