"""What listings say of a handle's value: its Python type, and how much of it readers share."""

from bridge.wire.descriptor import Layout

_MOST_REMEMBERED = 4096

_TENSORS = {
    "numpy": "numpy.ndarray",
    "torch": "torch.Tensor",
    "jax": "jax.Array",
    "cupy": "cupy.ndarray",
}
_ARROW_FORMS = {"table": "Table", "array": "Array", "chunked_array": "ChunkedArray"}


class Contents:
    """A producer cannot know of every class that copies its arrays, so readers correct it."""

    def __init__(self) -> None:
        self._shared_bytes: dict[int, int] = {}  # by handle, as its last reader found

    def learn(self, handle: int, shared_bytes: int) -> None:
        known = self._shared_bytes
        known.pop(handle, None)
        known[handle] = shared_bytes
        if len(known) > _MOST_REMEMBERED:
            del known[next(iter(known))]

    def shared_bytes(self, handle: int, layout: Layout) -> int | None:
        """None for a tree whose producer has not said."""
        if handle in self._shared_bytes:
            return self._shared_bytes[handle]
        if layout.kind == "tree" and layout.rebuilt_bytes is None:
            return None
        return max(layout.size_bytes - (layout.rebuilt_bytes or 0), 0)


def python_type(layout: Layout) -> str | None:
    """What Python's `get` gives."""
    framework, _, form = (layout.framework or "").partition(".")
    if layout.kind == "tree":
        return layout.python_type
    if layout.kind == "dlpack":
        if framework == "numpy" and form:
            return f"numpy.{form}"
        if framework == "torch" and form.startswith("parameter"):
            return "torch.Parameter"
        return _TENSORS.get(framework, _TENSORS["numpy"])
    if framework in ("pandas", "polars"):
        return f"{framework}.{'Series' if form == 'series' else 'DataFrame'}"
    return f"pyarrow.{'RecordBatch' if form == 'batch' else _ARROW_FORMS[layout.form]}"
