"""Opens what `pickler` has made, if the reader allows that.

Stored pickles call this file's private functions by name, so each must keep its name and meaning.
"""

import pickle
import sys
from typing import Any

from bridge.codecs.converters import class_names
from bridge.codecs.interface import Reading
from bridge.common.pickles import Unpickler
from bridge.errors import BridgeError, UnsupportedType
from bridge.frameworks import torch_storages
from bridge.tensors.sources import Array

_MOST_LOADED = 256

_loaded: dict[str, tuple[bytes, Any]] = {}  # by name, the last definition and what it defined


def load_definition(name: str, definition: bytes) -> Any:
    """Unpickles what `definitions` has made. The caller has checked that the reader allows that."""
    last, thing = _loaded.get(name, (None, None))
    if last != definition:
        python, _, data = definition.partition(b"\n")
        _check_python(python.decode())
        thing = pickle.loads(data)
        if len(_loaded) >= _MOST_LOADED:
            _loaded.clear()
        _loaded[name] = definition, thing
    return thing


def _check_python(cache_tag: str) -> None:
    """Another version's bytecode would crash this process."""
    if cache_tag != sys.implementation.cache_tag:
        raise UnsupportedType(
            f"the value has code for {cache_tag[:40]}, and this is {sys.implementation.cache_tag}: "
            "define its functions and classes in a module that both can import"
        )


def _from_main(name: str, definition: bytes) -> Any:
    own = class_names.in_main(name)
    return load_definition(f"__main__:{name}", definition) if own is None else own


def _tensor(storage: Any, dtype: Any, offset: int, shape: Any, strides: Any) -> Any:
    return torch_storages.tensor_in(storage, dtype, offset, shape, strides)


def _array(part: Array, kind: type[Array], is_writable: bool) -> Array:
    array = part.view(kind)
    array.flags.writeable = is_writable
    return array


def _storage(array: Array) -> Any:
    return torch_storages.over(array)


def _copy_of_storage(data: Any) -> Any:
    return torch_storages.copy_of(data)


def _storage_under(data: Any) -> Any:
    return data.untyped_storage()


def _copy_of_storage_under(data: Any) -> Any:
    return data.clone().untyped_storage()


def _typed_storage(storage: Any, dtype: Any) -> Any:
    return sys.modules["torch"].TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _unpickle(plain: Any, python: str | None, reading: Reading) -> Any:
    if not reading.context.may_pickle:
        raise UnsupportedType(
            "the value was pickled, and unpickling runs code: to allow it, connect with pickle=True"
        )
    if not reading.is_trusted:
        raise UnsupportedType(
            "the value was pickled, and Bridge unpickles only what this user's own processes pass "
            "through shared memory on one machine"
        )
    if python:
        _check_python(python)
    try:
        return Unpickler(plain["pickle"], plain["leaves"], plain["buffers"]).load()
    except (BridgeError, MemoryError):
        raise
    except Exception as error:
        raise UnsupportedType(f"unpickling the value raised {error!r}") from error


REBUILDERS = {"pickle": _unpickle}
