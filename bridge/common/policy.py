"""Which routes and sizes the settings allow. Client and worker apply the same rules."""

from bridge.common.config import Switches
from bridge.common.sizes import exact_size
from bridge.errors import TooLarge, ZeroCopyUnavailable

REASONS = {
    "disabled": "zero-copy is switched off (enabled=false)",
    "dlpack_disabled": "zero-copy is switched off for tensors (dlpack=false)",
    "arrow_disabled": "zero-copy is switched off for Arrow data (arrow=false)",
    "not_attached": "this client is not attached to the arena",
    "other_build": "the worker is of another build of Bridge, whose table has another layout",
    "layout": "the consumer cannot use this tensor's strides, alignment or dtype in place",
    "mapping": "the system refused another memory mapping",
    "no_device": "this process does not see the GPU that the tensor is on",
    "worker_no_device": "the worker does not see the GPU that the tensor is on",
    "ipc": "the driver could not share GPU memory between processes",
    "device_full": "the worker has no room on the GPU for the tree's tensors",
    "via_host": "the tensor's producer had to send it through host memory",
    "to_host": "the consumer needs on the host a tensor that is on a GPU",
    "to_device": "the consumer needs on a GPU a tensor that is on the host",
    "tree": "a GPU tensor inside a frame or Records is stored in host memory",
    "rebuilt": "each reader has to make its own copy of part of this value",
    "requested": "the import names another device than the tensor's",
}
REBUILT = "rebuilt"
REQUESTED = "requested"  # a copy that was asked for: only `strict` refuses it


class Policy:
    """The switches of one side or of both, given by the side's name."""

    def __init__(self, max_bytes: int, device_max_bytes: int | None, **sides: Switches) -> None:
        self.max_bytes = max_bytes
        self.device_max_bytes = device_max_bytes  # None if it is each GPU's own capacity
        self.marks = all(switches.marks for switches in sides.values())
        self._strict = [side for side, switches in sides.items() if switches.strict]
        self.is_strict = bool(self._strict)
        self._no_fallback = [side for side, s in sides.items() if not s.allow_fallback]
        # Why each kind may not be shared, or None where it may.
        self.fallback_reasons: dict[str, str | None] = {"dlpack": None, "arrow": None}
        for kind in self.fallback_reasons:
            if not all(switches.enabled for switches in sides.values()):
                self.fallback_reasons[kind] = "disabled"
            elif not all(getattr(switches, kind) for switches in sides.values()):
                self.fallback_reasons[kind] = f"{kind}_disabled"
        self.fallback_reasons["tree"] = self.fallback_reasons["dlpack"]

    def check_size(self, size_bytes: int, exact: bool = True) -> None:
        _check_size(size_bytes, self.max_bytes, exact)

    def check_device_size(self, size_bytes: int, capacity_bytes: int | None = None) -> None:
        if limit := self.device_max_bytes or capacity_bytes:
            _check_size(size_bytes, limit, True)

    def check_staging(self) -> None:
        if self._strict:
            raise ZeroCopyUnavailable(
                f"the data must be copied into the arena, and the {self._strict[0]} has "
                "strict=true; write it into an array from client.empty instead",
                "strict",
            )

    def check_conversion(self, what: str, advice: str) -> None:
        """For a copy that a reader makes, because its library cannot use the stored form."""
        if self._strict:
            raise ZeroCopyUnavailable(
                f"{what} would be copied, and the {self._strict[0]} has strict=true; {advice}",
                "strict",
            )

    def check_move(self, reason: str, cause: str = "") -> None:
        """For a copy to or from a GPU."""
        if self._strict or reason != REQUESTED:
            self.check_fallback(reason, cause)

    def check_fallback(self, reason: str, cause: str = "") -> None:
        if self._strict:
            setting = f"the {self._strict[0]} has strict=true"
        elif self._no_fallback:
            setting = f"the {self._no_fallback[0]} has allow_fallback=false"
        else:
            return
        raise ZeroCopyUnavailable(
            f"a copy is needed because {explain(reason, cause)}, and {setting}", reason
        )


def explain(reason: str, cause: str = "") -> str:
    return REASONS.get(reason, reason) + (f" ({cause})" if cause else "")


def _check_size(size_bytes: int, limit: int, exact: bool) -> None:
    if size_bytes > limit:
        raise TooLarge(
            f"the data takes {'' if exact else 'at least '}{exact_size(size_bytes)}, "
            f"and max_bytes is {exact_size(limit)}"
        )


def known_reason(reason: str) -> str:
    """A peer may give any text as its reason, so counts by reason use this."""
    return reason if reason in REASONS else "other"
