"""JAX's arrays."""

import sys
import traceback
from functools import partial
from typing import Any

import numpy as np

from bridge.errors import BridgeError, UnsupportedType
from bridge.frameworks.base import TensorFramework
from bridge.tensors import numpy_types
from bridge.tensors.host import HostTensor
from bridge.tensors.payload import Admit
from bridge.tensors.sources import Array, array_over, from_producer, is_a, out_of_reach
from bridge.tensors.tensor import Tensor
from bridge.wire import dtypes

_ALIGNMENT = 64  # JAX silently copies anything less aligned
_WITH_ANY_ORDER = (0, 10)  # 0.7 silently reads a transposed capsule as row-major


class Jax(TensorFramework):
    name = "jax"
    needs_capsules_back = True  # or else it refuses to donate the array

    def owns(self, x: Any) -> bool:
        return is_a(x, "jax", "Array")

    def as_array(self, x: Any, admit: Admit) -> tuple[Array, str | None]:
        try:
            devices = x.devices()
            if away := [device for device in devices if device.platform not in ("cpu", "gpu")]:
                raise out_of_reach(away[0])
            known = dtypes.DLPACK_TYPES.get(str(x.dtype))
            if len(devices) == 1 and known and known.bits >= 8:
                return from_producer(x, admit)
            if any(device.platform == "gpu" for device in devices):
                raise UnsupportedType(
                    f"a JAX array of {x.dtype} on {len(devices)} GPUs has no usable capsule: "
                    "export jax.device_get(x), or its shards one by one"
                )
            # JAX has no capsule for shards, and its capsules do not say how it packs narrow types.
            admit(x.nbytes)
            return np.asarray(x), None
        except BridgeError:
            raise
        except (TypeError, RuntimeError, AttributeError) as error:
            raise UnsupportedType(f"this JAX array has no values to export: {error}") from error

    def from_tensor(self, module: Any, tensor: Tensor) -> Any:
        _check_dtype(module, tensor.dtype)
        if tensor.is_on_gpu and not _has_gpu(module):
            tensor = tensor.on_host()
        if not tensor.is_narrow:
            return module.numpy.from_dlpack(tensor.offer(partial(_is_usable, module, tensor)))
        if not isinstance(tensor, HostTensor):
            raise UnsupportedType(f"JAX packs {tensor.dtype}; import it with device='cpu'")
        dtype = numpy_types.resolve(tensor.dtype)
        copy = array_over(tensor.layout.shape, dtype, tensor.reported_copy("layout"))
        return module.numpy.asarray(copy)  # which packs it

    def form_of(self, x: Any) -> str:
        """An array that was made from a Python number takes the dtype of what it meets."""
        return "weak" if getattr(x, "weak_type", False) else ""

    def restore(self, module: Any, x: Any, form: str, is_as_put: bool) -> Any:
        if form != "weak" or not is_as_put:
            return x
        # A new array, since setting `aval` as JAX's pickle does would mislead its compiled code.
        return type(x)(x.aval.update(weak_type=True), x.sharding, [x], committed=x.committed)

    def is_importing(self) -> bool:
        """Whether JAX is what asks for a capsule. The protocol does not say who does."""
        return self.name in sys.modules and any(
            frame.f_code.co_name == "from_dlpack"
            and frame.f_globals.get("__name__", "").partition(".")[0] == self.name
            for frame, _ in traceback.walk_stack(sys._getframe())
        )

    def await_kernels(self, ordinal: int, platform: str = "gpu") -> None:
        """A device runs computations in order, so it waits for one more."""
        jax = sys.modules["jax"]
        devices = jax.local_devices(backend=platform)
        (device,) = (own for own in devices if own.local_hardware_id == ordinal)
        x = jax.device_put(np.zeros((), np.int8), device)
        (x + x).block_until_ready()


def _check_dtype(jax: Any, name: str) -> None:
    if name not in dtypes.DLPACK_TYPES or not hasattr(jax.numpy, name):
        raise UnsupportedType(f"JAX has no {name} arrays; use .numpy()")
    dtype = numpy_types.resolve(name)
    if (narrowed := jax.dtypes.canonicalize_dtype(dtype)) != dtype:
        raise UnsupportedType(
            f"JAX would silently turn {name} into {narrowed}; call "
            "jax.config.update('jax_enable_x64', True), or export a narrower type"
        )


def _has_gpu(jax: Any) -> bool:
    try:
        return bool(jax.devices("gpu"))
    except RuntimeError:
        return False


def _is_usable(jax: Any, tensor: Tensor, item_bytes: int) -> bool:
    strides = [stride for stride, _ in tensor.steps(item_bytes)]
    if strides != sorted(strides, reverse=True) and jax.__version_info__ < _WITH_ANY_ORDER:
        return False
    return tensor.is_dense(item_bytes) and tensor.address % _ALIGNMENT == 0
