// Keeps clients' free lists filled with slots and blocks, so that an export needs no request. Who
// gets what is the caller's decision. Use it from one thread.
#pragma once

#include <deque>
#include <map>

#include "store/handle_index.hpp"

namespace bridge {

class Preallocator {
 public:
  Preallocator(TableAdmin& admin, HandleIndex& handle_index, Allocator& allocator)
      : table_(admin.table()), index_(handle_index), allocator_(allocator) {}

  // From now on, keep slots on that area's free list: more of them, the faster they are taken.
  void supply_slots(uint32_t area);

  // From now on, keep `depth` blocks of `size` bytes on one of its free lists.
  void supply_blocks(uint32_t area, uint32_t list, uint64_t size, uint32_t depth);

  // Takes everything back from that area, and supplies no more.
  void cancel(uint32_t area, double now);

  // These only ever rise while the client takes things.
  uint64_t slots_taken(uint32_t area) const;
  uint64_t blocks_taken(uint32_t area, uint32_t list) const;

  // Fills the free lists, taking at most `cold_budget` of new memory. True if that held it back.
  bool refill(uint64_t cold_budget, double now);

  // Takes back all that is unclaimed, even from a stopped client. True if there was anything.
  bool recall(double now);

  // The bytes that are lent in advance and not yet claimed. The rest are then counted exactly.
  uint64_t idle_bytes(double now);

 private:
  struct Order {
    uint64_t size = 0;
    uint32_t depth = 0;
    std::deque<Id> out;  // until each is seen to be claimed
  };
  struct Client {
    uint32_t slots = 0;
    Order orders[ClientArea::kFreeLists];
  };

  void refill_slots(uint32_t area, Client& client);
  void follow(Order& order, double now);
  bool recall(uint32_t area, Client& client, double now);
  bool recall(FreeList& list, Order& order);

  const Table& table_;
  HandleIndex& index_;
  Allocator& allocator_;
  std::map<uint32_t, Client> clients_;
};

}  // namespace bridge
