"""What a framework's file provides."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any, ClassVar

from bridge.errors import MissingFramework, UnsupportedType
from bridge.tensors import sources
from bridge.tensors.payload import Admit
from bridge.tensors.sources import Array
from bridge.tensors.tensor import Tensor


class Framework:
    name: ClassVar[str]  # of its module, and as `framework=` takes it

    def owns(self, x: Any) -> bool:
        raise NotImplementedError

    def load(self, needed_by: str) -> Any:
        try:
            return import_module(self.name)
        except ImportError as error:
            # Not through a local variable, which would tie the callers' views into a cycle.
            raise self._missing(needed_by, error) from error

    def _missing(self, needed_by: str, error: ImportError) -> MissingFramework:
        missing = MissingFramework(
            f"{needed_by} needs the {self.name} package, which is not installed "
            f"or does not import: {error}"
        )
        missing.name = self.name
        return missing


class TensorFramework(Framework):
    needs_gpu: ClassVar[bool] = False
    # While a capsule of one of its tensors is held, it cannot do all that it could with the tensor.
    needs_capsules_back: ClassVar[bool] = False

    def __init__(self) -> None:
        # By dtype, once it has been loaded. Each makes a tensor over an aligned, row-major array
        # that is the caller's alone, and is several times as quick as `from_tensor`.
        self.adopters: dict[str | None, Callable[[Array], Any]] = {}

    def as_array(self, x: Any, admit: Admit) -> tuple[Array, str | None]:
        """As `sources.as_array`, for one of its own tensors."""
        return sources.as_array(x, admit)

    def from_tensor(self, module: Any, tensor: Tensor) -> Any:
        raise NotImplementedError

    def form_of(self, x: Any) -> str:
        """What `restore` needs besides the elements. Raises if the tensor could not come back."""
        return ""

    def restore(self, module: Any, x: Any, form: str, is_as_put: bool) -> Any:
        """Unless `is_as_put`, the caller has named this framework, and gets a plain tensor."""
        return x

    # The calling thread's state

    def uses_gpus(self) -> bool:
        """Whether it has a current GPU and streams. Asking creates no context."""
        return False

    def count_gpus(self) -> int:
        raise NotImplementedError

    def current_gpu(self) -> int:
        raise NotImplementedError

    def select_gpu(self, ordinal: int) -> None:
        raise NotImplementedError

    def current_stream(self, ordinal: int) -> object:
        return None

    def select_stream(self, stream: Any) -> None:
        """On the current GPU."""
        raise NotImplementedError

    # For one of its own tensors that is on a GPU

    def selected(self, x: Any) -> AbstractContextManager[object]:
        """Makes the tensor's device the current one, if the framework exports it only then."""
        return nullcontext()

    def compact(self, x: Any) -> Any:
        """A contiguous copy on the same GPU, or None if it cannot make one."""
        return None


def subclass_refusal(x: Any, remedy: str) -> UnsupportedType:
    return UnsupportedType(
        f"{type(x).__name__} would come back as another type: put {remedy}, register the class "
        "with bridge.register, or connect with pickle=True"
    )


class TableFramework(Framework):
    def to_arrow(self, x: Any) -> tuple[Any, str | None]:
        """What to export, and its origin: this framework's name, and any form after a dot."""
        raise NotImplementedError

    def from_arrow(self, module: Any, data: Any, form: str) -> Any:
        raise NotImplementedError
