#include "store/preallocator.hpp"

#include <algorithm>

namespace bridge {
namespace {

constexpr uint32_t kFirstSlots = 32;
constexpr uint64_t kShareOfFree = 4;  // of bytes and of entries, at most one part in this many

}  // namespace

void Preallocator::supply_slots(uint32_t area) {
  Client& client = clients_[area];
  client.slots = std::max(client.slots, kFirstSlots);
}

void Preallocator::supply_blocks(uint32_t area, uint32_t index, uint64_t size, uint32_t depth) {
  require(index < ClientArea::kFreeLists, "there is such a free list");
  FreeList& list = table_.area(area).blocks[index];
  Order& order = clients_[area].orders[index];
  size = block_bytes(size);
  if (size != order.size || depth == 0) recall(list, order);
  order.size = size;
  order.depth = std::min(depth, FreeList::kSize);
  list.low.store(order.depth / 2);
  table_.area(area).free_list_bytes[index].store(depth ? size : 0);
}

void Preallocator::cancel(uint32_t area, double now) {
  const auto found = clients_.find(area);
  if (found == clients_.end()) return;
  recall(area, found->second, now);
  for (Atomic& size : table_.area(area).free_list_bytes) size.store(0);
  // A block that is being claimed just now has yet to be shrunk.
  bool busy = false;
  for (Order& order : found->second.orders) {
    follow(order, now);
    order.depth = 0;
    busy = busy || !order.out.empty();
  }
  found->second.slots = 0;
  if (!busy) clients_.erase(found);
}

uint64_t Preallocator::slots_taken(uint32_t area) const {
  return table_.area(area).slots.taken.load();
}

uint64_t Preallocator::blocks_taken(uint32_t area, uint32_t list) const {
  return table_.area(area).blocks[list % ClientArea::kFreeLists].taken.load();
}

void Preallocator::refill_slots(uint32_t area, Client& client) {
  FreeList& list = table_.area(area).slots;
  const uint64_t left = list.count();
  if (left >= client.slots) return;
  if (list.put.load() && left <= client.slots / 2) {
    client.slots = std::min(2 * client.slots, FreeList::kSize);
  }
  list.low.store(client.slots / 2);
  const uint64_t count = std::min(client.slots - left, index_.slots_left() / kShareOfFree);
  for (const SlotId slot : index_.lend_slots(area, count)) list.add(slot);
}

void Preallocator::follow(Order& order, double now) {
  for (; !order.out.empty(); order.out.pop_front()) {
    const Id id = order.out.front();
    const Block& block = table_.block(id);
    const uint64_t state = block.state.load();
    const bool same_loan = make_id(index_of(id), state) == id;
    if (same_loan && status_of(state) != Status::kFree && !(block.flags.load() & Block::kSized))
      return;
    index_.shrink(id, now);
  }
}

uint64_t Preallocator::idle_bytes(double now) {
  uint64_t total = 0;
  for (auto& [area, client] : clients_) {
    for (Order& order : client.orders) {
      follow(order, now);
      for (const Id id : order.out) {
        const Block& block = table_.block(id);
        if (block.state.load() == make_state(id, Status::kLent, area)) total += block.size.load();
      }
    }
  }
  return total;
}

bool Preallocator::refill(uint64_t cold_budget, double now) {
  uint64_t lent_ahead = 0;
  for (auto& [area, client] : clients_) {
    refill_slots(area, client);
    for (Order& order : client.orders) {
      follow(order, now);
      lent_ahead += order.out.size() * order.size;
    }
  }
  bool held_back = false;
  for (auto& [area, client] : clients_) {
    for (uint32_t index = 0; index < ClientArea::kFreeLists; ++index) {
      Order& order = client.orders[index];
      FreeList& list = table_.area(area).blocks[index];
      while (order.depth && list.count() < order.depth && order.out.size() < 2 * FreeList::kSize) {
        const uint64_t free = allocator_.size_bytes - allocator_.used_bytes() + lent_ahead;
        if (lent_ahead + order.size > free / kShareOfFree ||
            index_.blocks_left() < kShareOfFree * FreeList::kSize) {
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
        lent_ahead += order.size;
        allocator_.take(*extent);
        list.add(order.out.emplace_back(index_.lend_block(area, *extent, cold > 0)));
      }
    }
  }
  return held_back;
}

bool Preallocator::recall(FreeList& list, Order& order) {
  bool any = false;
  while (list.take().first) {
  }
  // By their states, since a client may have stopped between taking one and claiming it.
  for (const Id id : order.out) {
    const uint64_t state = table_.block(id).state.load();
    if (status_of(state) == Status::kLent && make_id(index_of(id), state) == id) {
      index_.revoke_block(id);
      any = true;
    }
  }
  return any;
}

bool Preallocator::recall(uint32_t area, Client& client, double now) {
  bool any = false;
  ClientArea& lists = table_.area(area);
  while (const SlotId slot = lists.slots.take().first) index_.revoke_slot(slot);
  for (uint32_t index = 0; index < ClientArea::kFreeLists; ++index) {
    any = recall(lists.blocks[index], client.orders[index]) || any;
    follow(client.orders[index], now);
  }
  return any;
}

bool Preallocator::recall(double now) {
  const uint64_t used = allocator_.used_bytes();
  bool any = false;
  for (auto& [area, client] : clients_) any = recall(area, client, now) || any;
  return any || allocator_.used_bytes() < used;
}

}  // namespace bridge
