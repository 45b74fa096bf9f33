"""Who is lent what in advance. No sockets, and no clock.

A client that keeps asking for blocks of one size class gets a shelf of them, which the native
`Stock` keeps filled. Each further request means that the shelf ran out, so it is made deeper.
"""

from dataclasses import dataclass, field

from bridge._native import BLOCK_SHELVES, Stock, size_class

STEADY_AFTER = 3  # requests
IDLE_S = 2.0  # a client that exports nothing for this long gives everything back
_UNUSED_S = 30.0  # a busy client's shelf may lie unused while it renews its own blocks
_FIRST_BYTES = 256 << 10
_MOST_BYTES = 128 << 20  # on one shelf. Beside a larger block's copy, a request costs nothing.
_MOST_BLOCKS = 512


@dataclass(slots=True)
class _Order:
    shelf: int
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


class Advance:
    def __init__(self, stock: Stock) -> None:
        self._stock = stock
        self._accounts: dict[int, _Account] = {}  # by board

    def asked_for_slots(self, board: int, now: float) -> _Account:
        self._stock.supply_slots(board)
        account = self._accounts.setdefault(board, _Account(now))
        account.used_at = now
        return account

    def asked_for_block(self, board: int, size_bytes: int, now: float) -> None:
        orders = self.asked_for_slots(board, now).orders
        if size_bytes > _MOST_BYTES:
            return
        kind = size_class(size_bytes)
        if kind not in orders:
            if len(orders) == BLOCK_SHELVES:
                self._drop(board, orders, min(orders, key=lambda other: orders[other].used_at))
            shelf = min({*range(BLOCK_SHELVES)} - {order.shelf for order in orders.values()})
            orders[kind] = _Order(shelf, size_bytes, now)
        order = orders[kind]
        order.used_at, order.requests = now, order.requests + 1
        if size_bytes != order.size_bytes:
            order.size_bytes = 1 << kind  # a claimer gives back what it does not need
        if order.requests >= STEADY_AFTER:
            size = max(order.size_bytes, 64)
            depth = 2 * order.depth or min(max(_FIRST_BYTES // size, 2), 32)
            order.depth = min(depth, _MOST_BYTES // size, _MOST_BLOCKS)
            self._stock.supply_blocks(board, order.shelf, size, order.depth)

    def forget(self, board: int, now: float) -> None:
        self._accounts.pop(board, None)
        self._stock.cancel(board, now)

    def tidy(self, now: float) -> None:
        """Take back what lies unused."""
        stock = self._stock
        for board, account in list(self._accounts.items()):
            if (taken := stock.slots_taken(board)) != account.taken:
                account.taken, account.used_at = taken, now
            for kind, order in list(account.orders.items()):
                if (taken := stock.blocks_taken(board, order.shelf)) != order.taken:
                    order.taken, order.used_at, account.used_at = taken, now, now
                elif now - order.used_at > _UNUSED_S:
                    self._drop(board, account.orders, kind)
            if now - account.used_at > IDLE_S:
                self.forget(board, now)

    def _drop(self, board: int, orders: dict[int, _Order], kind: int) -> None:
        self._stock.supply_blocks(board, orders.pop(kind).shelf, 0, 0)
