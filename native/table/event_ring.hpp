// A client's ring of events to the worker: one writer, one reader, records of varying length.
// The table never depends on an event's content; an event only says where to look, and what to
// publish.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "table/table.hpp"

namespace bridge {

enum class EventType : uint8_t { kReleased, kExported, kImported, kClosed, kDropped };

struct EventHead {
  Id id;  // a block for kReleased, otherwise a handle
  uint64_t started_ns;
  uint64_t duration_ns;
  uint64_t correlation;  // or for kDropped, the `group_key` of whoever has lost the item
  uint16_t layout_bytes : 15;
  bool is_marked : 1;  // the worker is to publish its times as a pair of marks too
  uint8_t reason_bytes;
  EventType type;
  uint32_t thread;
};

struct ClientEvent {
  EventHead head;
  uint32_t area;
  std::string layout;
  std::string reason;
};

constexpr bool is_fallback(const EventHead& head) {
  return head.reason_bytes && head.type < EventType::kClosed;
}

constexpr uint64_t kMaxEventBytes = sizeof(EventHead) + kMaxLayoutBytes + 255;

// Borrows the table segment. The caller keeps writers, and readers, to one at a time.
class EventRing {
 public:
  EventRing(const Table& table, uint32_t area)
      : area_(table.area(area)), bytes_(table.ring(area)), index_(area) {}

  uint64_t used() const { return area_.written.load() - area_.read.load(); }

  // The caller has checked `used`. An event is invisible until it is whole.
  void write(EventHead head, std::string_view layout, std::string_view reason);

  // Adds to both. Without `whole`, only fallbacks have their texts, and other imports are left out.
  void read_all(std::vector<ClientEvent>& events, std::vector<Id>& released, bool whole);

 private:
  uint64_t put(uint64_t position, const void* data, uint64_t size);
  uint64_t get(uint64_t position, void* data, uint64_t size) const;

  ClientArea& area_;
  std::byte* bytes_;
  uint32_t index_;
};

}  // namespace bridge
