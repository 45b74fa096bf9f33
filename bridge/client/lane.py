"""What the native lane asks about each new dtype and shape. None sends a call the general way."""

from typing import Any

import numpy as np
from msgspec.structs import replace

from bridge.client.view import View
from bridge.descriptor import Layout, decode_details, decode_layout, encode, tensor_bytes
from bridge.errors import BridgeError
from bridge.formats import numpy_types, tensors
from bridge.formats.sources import Array
from bridge.policy import Policy
from bridge.ref import Ref


class Rules:
    ref_type = Ref
    view_type = View
    decode_details = staticmethod(decode_details)

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def plan_export(self, x: Array) -> tuple[Any, ...] | None:
        try:
            name, fields = numpy_types.describe(x.dtype)
            self._policy.check_size(x.nbytes)
        except BridgeError:
            return None
        if fields is not None:
            return None
        layout = Layout("dlpack", name, x.shape, x.nbytes)
        shared = encode(replace(layout, route="shared"))
        staged = None if self._policy.is_strict else encode(layout)
        return x.dtype, name, layout.shape, layout.size_bytes, shared, staged

    def plan_import(self, encoded: bytes) -> tuple[Layout, Any, int, tuple[int, ...]] | None:
        """The layout, a view's `_plain_dtype`, the bytes that this needs, and the shape."""
        layout = decode_layout(encoded)
        name = layout.dtype or ""
        if layout.kind != "dlpack" or layout.uuid or layout.mutable or name.startswith("|V"):
            return None
        if layout.strides is not None:
            return layout, None, 0, layout.shape
        dtype = numpy_types.resolve(name)
        return layout, dtype, tensor_bytes(layout.shape, dtype.itemsize), layout.shape

    def plan_empty(self, shape: Any, dtype: Any) -> tuple[Any, ...] | None:
        if not isinstance(dtype, str | type | np.dtype):
            return None  # it could change
        try:
            layout, resolved = tensors.blank(shape, dtype)
            self._policy.check_size(layout.size_bytes)
        except BridgeError:
            return None
        return dtype, resolved, layout.size_bytes
