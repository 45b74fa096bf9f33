"""Which clients get blocks and slots before they ask.

A client that keeps asking for blocks of one size class gets a free list of them, which the
native `Preallocator` keeps filled. A further request means that the list ran out, so it deepens.
"""

from dataclasses import dataclass, field

from bridge._native import FREE_LISTS, Preallocator, size_class

STEADY_AFTER = 3  # requests
IDLE_S = 2.0  # a client that exports nothing for this long gives everything back
_UNUSED_S = 30.0  # a busy client's free list may lie unused while it renews its own blocks
_FIRST_BYTES = 256 << 10
_MOST_BYTES = 128 << 20  # on one free list. Beside a larger block's copy, a request costs nothing.
_MOST_BLOCKS = 512


@dataclass(slots=True)
class _Order:
    free_list: int
    size_bytes: int
    used_at: float
    requests: int = 0
    depth: int = 0
    taken: int = 0


@dataclass(slots=True)
class _Account:
    used_at: float
    taken: int = 0
    orders: dict[int, _Order] = field(default_factory=dict)  # by size class


class PreallocationPolicy:
    def __init__(self, preallocator: Preallocator) -> None:
        self._preallocator = preallocator
        self._accounts: dict[int, _Account] = {}  # by area

    def asked_for_slots(self, area: int, now: float) -> _Account:
        self._preallocator.supply_slots(area)
        account = self._accounts.setdefault(area, _Account(now))
        account.used_at = now
        return account

    def asked_for_block(self, area: int, size_bytes: int, now: float) -> None:
        orders = self.asked_for_slots(area, now).orders
        if size_bytes > _MOST_BYTES:
            return
        kind = size_class(size_bytes)
        if kind not in orders:
            if len(orders) == FREE_LISTS:
                self._drop(area, orders, min(orders, key=lambda other: orders[other].used_at))
            free_list = min({*range(FREE_LISTS)} - {order.free_list for order in orders.values()})
            orders[kind] = _Order(free_list, size_bytes, now)
        order = orders[kind]
        order.used_at, order.requests = now, order.requests + 1
        if size_bytes != order.size_bytes:
            order.size_bytes = 1 << kind  # a claimer gives back what it does not need
        if order.requests >= STEADY_AFTER:
            size = max(order.size_bytes, 64)
            depth = 2 * order.depth or min(max(_FIRST_BYTES // size, 2), 32)
            order.depth = min(depth, _MOST_BYTES // size, _MOST_BLOCKS)
            self._preallocator.supply_blocks(area, order.free_list, size, order.depth)

    def forget(self, area: int, now: float) -> None:
        self._accounts.pop(area, None)
        self._preallocator.cancel(area, now)

    def housekeeping(self, now: float) -> None:
        """Take back what lies unused."""
        preallocator = self._preallocator
        for area, account in list(self._accounts.items()):
            if (taken := preallocator.slots_taken(area)) != account.taken:
                account.taken, account.used_at = taken, now
            for kind, order in list(account.orders.items()):
                if (taken := preallocator.blocks_taken(area, order.free_list)) != order.taken:
                    order.taken, order.used_at, account.used_at = taken, now, now
                elif now - order.used_at > _UNUSED_S:
                    self._drop(area, account.orders, kind)
            if now - account.used_at > IDLE_S:
                self.forget(area, now)

    def _drop(self, area: int, orders: dict[int, _Order], kind: int) -> None:
        self._preallocator.supply_blocks(area, orders.pop(kind).free_list, 0, 0)
