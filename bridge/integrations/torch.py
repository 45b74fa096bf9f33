"""Shares PyTorch's datasets, batches and modules among processes."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from bridge.client.lowlevel import LowLevel
from bridge.errors import BadRequest
from bridge.integrations._batches import SharedCollate
from bridge.integrations._datasets.context import sharing_context
from bridge.integrations._datasets.sharing import share_dataset
from bridge.integrations._modules.loading import load_module
from bridge.integrations._modules.storing import put_module
from bridge.integrations._pickling import client_at

__all__ = ["DataLoader", "load_module", "put_module", "share_dataset", "shared_collate"]

T_co = TypeVar("T_co", covariant=True)

_STOCK_CONTEXT = torch.utils.data.DataLoader.multiprocessing_context


def shared_collate(
    collate_fn: Callable[[Any], Any] | None = None, *, endpoint: str | None = None
) -> Callable[[Any], Any]:
    """A `collate_fn` that has any PyTorch loader pass its batches through Bridge.

    Args:
        collate_fn: The function that makes a batch. By default it is the loader's usual one.
        endpoint: The Bridge worker to use. By default it is the one that `bridge.connect()` finds.

    Returns:
        A function that gives the same batches. It needs Bridge only in a loader's workers.

    Raises:
        BadRequest: `collate_fn` is no function, as when this is itself given to a loader.
    """
    if not (collate_fn is None or callable(collate_fn)):
        raise BadRequest(
            f"collate_fn: expected a function, got {type(collate_fn).__name__}. Give the loader "
            "the result of calling this, as in collate_fn=shared_collate()"
        )
    return SharedCollate(collate_fn, endpoint)


class DataLoader(torch.utils.data.DataLoader[T_co]):  # type: ignore[misc]
    """Takes the arguments of `torch.utils.data.DataLoader`, and yields the same batches.

    The batches come through the arena, and the dataset's arrays go through it to any workers that
    are not forked. It uses the Bridge worker that `bridge.connect(endpoint)` finds.
    """

    # Two attributes do all of that, so a library that makes its own loader from them keeps it.

    def __init__(self, *args: Any, endpoint: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.endpoint = endpoint

    @property
    def collate_fn(self) -> Any:
        given = self.__dict__["collate_fn"]
        if not self.num_workers or isinstance(given, SharedCollate):
            return given
        return SharedCollate(given, self.endpoint)

    @collate_fn.setter
    def collate_fn(self, given: Any) -> None:
        self.__dict__["collate_fn"] = given

    @property
    def multiprocessing_context(self) -> Any:
        given = _STOCK_CONTEXT.fget(self)
        return sharing_context(given, self.endpoint) if self.num_workers else given

    @multiprocessing_context.setter
    def multiprocessing_context(self, given: Any) -> None:
        _STOCK_CONTEXT.fset(self, given)

    def __iter__(self) -> Any:
        if self.num_workers and getattr(self, "_iterator", None) is None:
            client = LowLevel(client_at(self.endpoint))  # an error is clearer here than in a worker
            if reason := client.fallback_reason():
                client.fall_back(reason)
        return super().__iter__()
