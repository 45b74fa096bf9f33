// Keeps clients' shelves filled with slots and blocks, so that an export needs no request. Who gets
// what is the caller's decision. Use it from one thread.
#pragma once

#include <deque>
#include <map>

#include "ledger.hpp"

namespace bridge {

class Stock {
 public:
  Stock(Keeper& keeper, Ledger& ledger, Allocator& allocator)
      : control_(keeper.control()), ledger_(ledger), allocator_(allocator) {}

  // From now on, keep slots on that board's shelf: more of them, the faster they are taken.
  void supply_slots(uint32_t board);

  // From now on, keep `depth` blocks of `size` bytes on one of its shelves.
  void supply_blocks(uint32_t board, uint32_t shelf, uint64_t size, uint32_t depth);

  // Takes everything back from that board, and supplies no more.
  void cancel(uint32_t board, double now);

  // These only ever rise while the client takes things.
  uint64_t slots_taken(uint32_t board) const;
  uint64_t blocks_taken(uint32_t board, uint32_t shelf) const;

  // Fills the shelves, taking at most `cold_budget` of new memory. True if that held it back.
  bool refill(uint64_t cold_budget, double now);

  // Takes back all that is unclaimed, even from a stopped client. True if there was anything.
  bool recall(double now);

  // The bytes that are lent in advance and not yet claimed. The rest are then counted exactly.
  uint64_t idle_bytes(double now);

 private:
  struct Order {
    uint64_t size = 0;
    uint32_t depth = 0;
    std::deque<Ticket> out;  // until each is seen to be claimed
  };
  struct Account {
    uint32_t slots = 0;
    Order orders[Board::kBlockShelves];
  };

  void refill_slots(uint32_t board, Account& account);
  void follow(Order& order, double now);
  bool recall(uint32_t board, Account& account, double now);
  bool recall(Shelf& shelf, Order& order);

  const Control& control_;
  Ledger& ledger_;
  Allocator& allocator_;
  std::map<uint32_t, Account> accounts_;
};

}  // namespace bridge
