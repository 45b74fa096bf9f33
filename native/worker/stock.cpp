#include "stock.hpp"

#include <algorithm>

namespace bridge {
namespace {

constexpr uint32_t kFirstSlots = 32;
constexpr uint64_t kShareOfFree = 4;  // of bytes and of entries, at most one part in this many

}  // namespace

void Stock::supply_slots(uint32_t board) {
  Account& account = accounts_[board];
  account.slots = std::max(account.slots, kFirstSlots);
}

void Stock::supply_blocks(uint32_t board, uint32_t index, uint64_t size, uint32_t depth) {
  require(index < Board::kBlockShelves, "there is such a shelf");
  Shelf& shelf = control_.board(board).blocks[index];
  Order& order = accounts_[board].orders[index];
  size = block_bytes(size);
  if (size != order.size || depth == 0) recall(shelf, order);
  order.size = size;
  order.depth = std::min(depth, Shelf::kSize);
  shelf.low.store(order.depth / 2);
  control_.board(board).shelf_bytes[index].store(depth ? size : 0);
}

void Stock::cancel(uint32_t board, double now) {
  const auto found = accounts_.find(board);
  if (found == accounts_.end()) return;
  recall(board, found->second, now);
  for (Word& size : control_.board(board).shelf_bytes) size.store(0);
  // A block that is being claimed just now has yet to be shrunk.
  bool busy = false;
  for (Order& order : found->second.orders) {
    follow(order, now);
    order.depth = 0;
    busy = busy || !order.out.empty();
  }
  found->second.slots = 0;
  if (!busy) accounts_.erase(found);
}

uint64_t Stock::slots_taken(uint32_t board) const {
  return control_.board(board).slots.taken.load();
}

uint64_t Stock::blocks_taken(uint32_t board, uint32_t shelf) const {
  return control_.board(board).blocks[shelf % Board::kBlockShelves].taken.load();
}

void Stock::refill_slots(uint32_t board, Account& account) {
  Shelf& shelf = control_.board(board).slots;
  const uint64_t left = shelf.count();
  if (left >= account.slots) return;
  if (shelf.put.load() && left <= account.slots / 2) {
    account.slots = std::min(2 * account.slots, Shelf::kSize);
  }
  shelf.low.store(account.slots / 2);
  const uint64_t count = std::min(account.slots - left, ledger_.slots_left() / kShareOfFree);
  for (const Ticket slot : ledger_.lend_slots(board, count)) shelf.add(slot);
}

void Stock::follow(Order& order, double now) {
  for (; !order.out.empty(); order.out.pop_front()) {
    const Ticket ticket = order.out.front();
    const Block& block = control_.block(ticket);
    const uint64_t word = block.word.load();
    const bool same_loan = make_ticket(index_of(ticket), word) == ticket;
    if (same_loan && state_of(word) != State::kFree && !(block.flags.load() & Block::kSized))
      return;
    ledger_.shrink(ticket, now);
  }
}

uint64_t Stock::idle_bytes(double now) {
  uint64_t total = 0;
  for (auto& [board, account] : accounts_) {
    for (Order& order : account.orders) {
      follow(order, now);
      for (const Ticket ticket : order.out) {
        const Block& block = control_.block(ticket);
        if (block.word.load() == make_word(ticket, State::kLent, board)) total += block.size.load();
      }
    }
  }
  return total;
}

bool Stock::refill(uint64_t cold_budget, double now) {
  uint64_t shelved = 0;
  for (auto& [board, account] : accounts_) {
    refill_slots(board, account);
    for (Order& order : account.orders) {
      follow(order, now);
      shelved += order.out.size() * order.size;
    }
  }
  bool held_back = false;
  for (auto& [board, account] : accounts_) {
    for (uint32_t index = 0; index < Board::kBlockShelves; ++index) {
      Order& order = account.orders[index];
      Shelf& shelf = control_.board(board).blocks[index];
      while (order.depth && shelf.count() < order.depth && order.out.size() < 2 * Shelf::kSize) {
        const uint64_t free = allocator_.size_bytes - allocator_.used_bytes() + shelved;
        if (shelved + order.size > free / kShareOfFree ||
            ledger_.blocks_left() < kShareOfFree * Shelf::kSize) {
          break;
        }
        const auto extent = allocator_.find(order.size);
        if (!extent) break;
        const uint64_t cold = allocator_.cold_bytes(*extent);
        if (cold > cold_budget) {
          held_back = true;
          break;
        }
        cold_budget -= cold;
        shelved += order.size;
        allocator_.take(*extent);
        shelf.add(order.out.emplace_back(ledger_.lend_block(board, *extent, cold > 0)));
      }
    }
  }
  return held_back;
}

bool Stock::recall(Shelf& shelf, Order& order) {
  bool any = false;
  while (shelf.take().first) {
  }
  // By their words, since a client may have stopped between taking one and claiming it.
  for (const Ticket ticket : order.out) {
    const uint64_t word = control_.block(ticket).word.load();
    if (state_of(word) == State::kLent && make_ticket(index_of(ticket), word) == ticket) {
      ledger_.revoke_block(ticket);
      any = true;
    }
  }
  return any;
}

bool Stock::recall(uint32_t board, Account& account, double now) {
  bool any = false;
  Board& shelves = control_.board(board);
  while (const Ticket slot = shelves.slots.take().first) ledger_.revoke_slot(slot);
  for (uint32_t index = 0; index < Board::kBlockShelves; ++index) {
    any = recall(shelves.blocks[index], account.orders[index]) || any;
    follow(account.orders[index], now);
  }
  return any;
}

bool Stock::recall(double now) {
  const uint64_t used = allocator_.used_bytes();
  bool any = false;
  for (auto& [board, account] : accounts_) any = recall(board, account, now) || any;
  return any || allocator_.used_bytes() < used;
}

}  // namespace bridge
