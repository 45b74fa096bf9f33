"""Digests values by their type and content, alike in every process.

A function or a class counts only by its name here. It is listed, for the caller to follow.
"""

import copyreg
import io
import itertools
import logging
import marshal
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from enum import Enum
from pathlib import PurePath
from pickle import PickleBuffer
from time import monotonic
from types import BuiltinFunctionType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from bridge.dependencies import large
from bridge.dependencies.hashing import digest_of, text_digest
from bridge.dependencies.kinds import (
    PLAIN,
    Bound,
    Digested,
    is_service,
    users_function,
    wrapped_by,
)
from bridge.dependencies.libraries import PYTHON, compiled_file, library_of
from bridge.dependencies.paths import narrow
from bridge.frameworks.torch_storages import as_tensor, bytes_of

_MARSHAL_VERSION = 2  # the last in which equal values have equal bytes
_LARGE_BYTES = 64 << 10  # of work
_BYTES_PER_OBJECT = 128  # the work that one counts for
_BYTES_PER_PLAIN = 16
_HASHED_AT_ONCE = 16 << 20
_MARSHALLED = PLAIN | {type(...)}
_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))


class Undigestible(Exception):
    """Says what a value has that has no content to go by."""


def of_argument(value: Any) -> Digested:
    """It reads all of the value, and raises `Undigestible` if it cannot."""
    try:
        return Digester(True).run(value)
    except RecursionError:
        raise Undigestible("is nested too deeply") from None


def of_variable(value: Any) -> Digested:
    """A logger, a lock or a client counts by its type. Anything unreadable equals only itself."""
    kind = type(value)
    if kind in PLAIN and not (kind in (str, bytes) and len(value) > _LARGE_BYTES):
        strings = (value,) if kind is str else ()
        return Digested(marshal.dumps(value, _MARSHAL_VERSION), (), strings)
    record = large.find(id(value))
    if record and record.may_stand_for(value):
        return record.found
    try:
        return _read_and_remember(value, record)[0]
    except RecursionError:
        return Digested(_identity_of(value))


def digest_of_plain(value: Any) -> bytes:
    """The digest that `of_variable` gives a plain value."""
    if type(value) in (str, bytes) and len(value) > _LARGE_BYTES:
        return of_variable(value).digest
    return marshal.dumps(value, _MARSHAL_VERSION)


def of_plain(values: tuple[Any, ...]) -> bytes | None:
    """A digest of them together, if they are all plain values."""
    if not _MARSHALLED.issuperset(map(type, values)):
        return None
    return digest_of(marshal.dumps(values, _MARSHAL_VERSION))


def _read_and_remember(value: Any, record: large.Record | None) -> tuple[Digested, int]:
    """Also gives the work that it took."""
    started = monotonic()
    digester = Digester(False)
    found = digester.run(value)
    if digester.work_bytes <= _LARGE_BYTES:
        large.forget(value)
        return found, digester.work_bytes
    if record is None:
        record = large.remember(value, found, digester.tensors)
    else:
        record.is_volatile |= found.digest != record.found.digest
        record.update(value, found, digester.tensors)
    record.allowance.cost_s = monotonic() - started
    return found, digester.work_bytes


_identities: dict[int, large.Record] = {}


def _identity_of(value: Any) -> bytes:
    """A digest that no other object has, in this process or another."""
    for key, record in _identities.copy().items():
        if record.is_orphaned():
            _identities.pop(key, None)
    if id(value) not in _identities:
        _identities[id(value)] = large.Record(value, Digested(os.urandom(16)))
    return _identities[id(value)].found.digest


def _name_of(thing: Any) -> str:
    module = getattr(thing, "__module__", None)
    return f"{'__main__' if module == '__mp_main__' else module}:{thing.__qualname__}"


def _is_tensor(value: Any) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("torch"), "Tensor", ()))


def _is_bulk(value: Any) -> bool:
    """Whether it is large all by itself, and so is remembered apart from what has it."""
    kind = type(value)
    if kind in (list, tuple, dict, set, frozenset):
        return len(value) * _BYTES_PER_PLAIN > _LARGE_BYTES
    if kind is np.ndarray:
        return bool(value.nbytes > _LARGE_BYTES)
    return _is_tensor(value) and value.numel() * value.element_size() > _LARGE_BYTES


class Digester:
    def __init__(self, is_argument: bool) -> None:
        self._is_argument = is_argument
        self._code: dict[Any, Any] = {}  # by identity
        self._strings: list[Any] = []
        self._seen: dict[int, tuple[Any, bytes]] = {}  # each kept alive, with its digest
        self.tensors: list[Any] = []
        self.work_bytes = 0

    def run(self, value: Any) -> Digested:
        digest = self._digest(value)
        return Digested(digest, tuple(self._code.values()), narrow(self._strings))

    def _digest(self, value: Any) -> bytes:
        kind = type(value)
        if kind in PLAIN:
            return self._plain(value, [value])
        if seen := self._seen.get(id(value)):
            return seen[1]
        if self._seen and not self._is_argument and _is_bulk(value):
            return self._bulk(value)
        self._seen[id(value)] = value, text_digest(f"a cycle to {len(self._seen)}")
        self.work_bytes += _BYTES_PER_OBJECT
        digest = self._container(value) or self._object(value)
        self._seen[id(value)] = value, digest
        return digest

    def _bulk(self, value: Any) -> bytes:
        record = large.find(id(value))
        if record and record.may_stand_for(value):
            found = record.found
        else:
            found, work_bytes = _read_and_remember(value, record)
            self.work_bytes += 0 if record else work_bytes
        self._code.update((id(thing), thing) for thing in found.code)
        self._strings += found.strings
        if _is_tensor(value):
            self.tensors.append(value)
        self._seen[id(value)] = value, found.digest
        return found.digest

    def _plain(self, value: Any, items: Iterable[Any]) -> bytes:
        data = marshal.dumps(value, _MARSHAL_VERSION)
        self.work_bytes += len(data)
        self._strings += [item for item in items if type(item) is str]
        return digest_of(data)

    def _tagged(self, tag: str, *parts: Any) -> bytes:
        return digest_of(text_digest(tag), *map(self._digest, parts))

    def _container(self, value: Any) -> bytes | None:
        kind = type(value)
        if kind is tuple or kind is list:
            self.work_bytes += len(value) * _BYTES_PER_PLAIN
            items = kind(value)  # another thread may be adding to it
            if PLAIN.issuperset(map(type, items)):
                return self._plain(items, items)
            return self._tagged(kind.__name__, *items)
        if kind is dict or kind is MappingProxyType:
            copy = dict(value)
            return digest_of(b"dict", self._fresh(list(copy)), self._fresh(list(copy.values())))
        if kind is set or kind is frozenset:
            digests = sorted(map(self._digest, list(value)))
            return digest_of(text_digest(kind.__name__), *digests)
        return self._fresh(list(value)) if kind in _VIEWS else None

    def _fresh(self, items: list[Any]) -> bytes:
        """For a list that has just been made, and so is not worth remembering."""
        return self._container(items) or b""

    def _object(self, value: Any) -> bytes:
        kind = type(value)
        if issubclass(kind, type | FunctionType | ModuleType):
            return self._named(value)
        if kind is MethodType or kind is BuiltinFunctionType:
            return self._method(value)
        if is_service(kind):
            return self._service(value)
        if issubclass(kind, PurePath):
            self._strings.append(value)
            return text_digest(f"path {value}")
        if issubclass(kind, Enum):
            return self._tagged("member", kind, value.name, value.value)
        if kind is np.ndarray or kind is np.memmap:
            return self._array(value)
        if _is_tensor(value) and (digest := self._tensor(value)):
            return digest
        if kind in (PickleBuffer, memoryview, mmap.mmap, bytearray):
            with memoryview(value) as view:
                content = self._content(np.asarray(view))
                return self._tagged(kind.__name__, view.format, view.shape, content)
        if callable(value) and users_function(value):
            return self._tagged("decorated", kind, wrapped_by(value))
        if identify := getattr(kind, "__bridge_identity__", None):  # what stands for its content
            return self._tagged("identified", kind, identify(value))
        return self._standard(value) or self._reduced(value)

    def _standard(self, value: Any) -> bytes | None:
        """What the standard library cannot pickle, and has content all the same."""
        kind = type(value)
        if kind is itertools.count:
            return text_digest(repr(value))
        if kind is ContextVar:
            return self._tagged("context", value.get(None))
        if kind is threading.local:
            return self._tagged("local", vars(value))
        if kind is weakref.ref:
            return self._tagged("weak", value())
        is_file = issubclass(kind, io.IOBase) and hasattr(value, "name")
        return self._file(value) if is_file and not self._is_argument else None

    def _file(self, file: Any) -> bytes:
        if file.closed or not file.readable():
            return text_digest("an output")
        if not (file.seekable() and isinstance(file.name, str)):
            return _identity_of(file)
        position = os.lseek(file.fileno(), 0, os.SEEK_CUR)
        return self._tagged("file", PurePath(file.name), position)

    def _follow(self, module_name: Any, thing: Any = None) -> None:
        """Lists the library that has this module, or else the thing itself."""
        library = library_of(module_name)
        if library is None and (file := compiled_file(module_name)):
            self._strings.append(PurePath(file))
        elif library is None and thing is not None:
            self._code[id(thing)] = thing
        elif library not in (None, PYTHON):
            self._code[library] = library

    def _named(self, thing: Any) -> bytes:
        if type(thing) is FunctionType:
            self._code[id(thing)] = thing  # a library's may be a closure over the user's values
            return text_digest(f"function {thing.__name__}")
        if isinstance(thing, ModuleType):
            self._follow(thing.__name__, thing)
            return text_digest(f"module {thing.__name__.replace('__mp_main__', '__main__')}")
        self._follow(thing.__module__, thing)
        return text_digest(f"class {_name_of(thing)}")

    def _method(self, method: Any) -> bytes:
        owner = method.__self__
        if type(method) is BuiltinFunctionType:
            self._follow(method.__module__)
            owner = None if isinstance(owner, ModuleType) else owner
            return self._tagged(f"builtin {_name_of(method)}", owner)
        function = users_function(method.__func__)
        if function is None or self._is_argument:
            return self._tagged("method", method.__func__, owner)
        self._code[id(method.__func__), id(owner)] = Bound.of(method.__func__, owner)
        return text_digest(f"method {_name_of(type(owner))}.{function.__name__}")

    def _service(self, value: Any) -> bytes:
        if self._is_argument and not isinstance(value, logging.Logger):
            raise Undigestible(f"has a {type(value).__name__}, which has no content to go by")
        return text_digest(f"service {_name_of(type(value))}")

    def _array(self, array: Any) -> bytes:
        self._follow("numpy")
        kind = repr(array.dtype), array.shape, np.isfortran(array)
        if array.dtype.hasobject or array.dtype.kind == "T":
            return digest_of(self._digest(kind), self._fresh(array.ravel().tolist()))
        if type(array) is np.memmap and array.filename and array.mode == "r":
            whole = np.frombuffer(array._mmap, np.uint8)  # type: ignore[attr-defined]
            place = array.offset, array.ctypes.data - whole.ctypes.data, array.strides
            return self._tagged("mapped", kind, PurePath(array.filename), place)
        if array.dtype.kind == "U":
            self._strings += array.ravel().tolist()
        return self._tagged("array", kind, self._content(array))

    def _content(self, array: Any) -> bytes:
        """Copies it a piece at a time, unless it is contiguous."""
        self.work_bytes += array.nbytes
        array = array.T if np.isfortran(array) else np.atleast_1d(array)
        if not array.nbytes:
            return b""
        rows = max(_HASHED_AT_ONCE * len(array) // array.nbytes, 1)
        pieces = (np.ascontiguousarray(array[at : at + rows]) for at in range(0, len(array), rows))
        hash_piece: Callable[[Any], bytes] = (
            xxh3_128_digest if array.nbytes > _LARGE_BYTES else digest_of
        )
        return digest_of(*(hash_piece(piece.reshape(-1).view(np.uint8).data) for piece in pieces))

    def _tensor(self, tensor: Any) -> bytes | None:
        """Copies one that is on a GPU. None for one that is more than its elements."""
        torch = sys.modules["torch"]
        is_dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
        if not is_dense or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            return None
        self.tensors.append(tensor)
        kind = type(tensor), str(tensor.dtype), tuple(tensor.shape), str(tensor.device)
        content = b""
        if not tensor.is_meta and tensor.numel():
            flat = tensor.detach().resolve_conj().resolve_neg().cpu().reshape(-1)
            packed = (
                flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)
            )
            content = self._content(bytes_of(packed.view(torch.uint8)))
        return self._tagged("tensor", kind, tensor.requires_grad, vars(tensor), content)

    def _reduced(self, value: Any) -> bytes:
        """By what pickle would keep of it."""
        kind = type(value)
        if _is_storage(kind):
            data = as_tensor(getattr(value, "_untyped_storage", value))
            return self._tagged("storage", str(getattr(value, "dtype", "")), data)
        try:
            reduce = copyreg.dispatch_table.get(kind)
            reduced = reduce(value) if reduce else value.__reduce_ex__(5)
        except (RecursionError, MemoryError):
            raise
        except Exception as error:
            if self._is_argument:
                raise Undigestible(f"has a {kind.__name__}, which cannot be pickled") from error
            return _identity_of(value)
        if isinstance(reduced, str):
            self._follow(module_name := getattr(value, "__module__", None))
            return self._tagged("global", kind, module_name, reduced)
        make, arguments, *rest = reduced
        items = [None if own is None else list(own) for own in rest[1:3]]
        return self._tagged(getattr(make, "__name__", ""), kind, arguments, *rest[:1], *items)


def _is_storage(kind: type) -> bool:
    """PyTorch's pickle of one has its address."""
    return kind.__module__ == "torch.storage"
