#include "table/event_ring.hpp"

#include <algorithm>
#include <cstring>

namespace bridge {

uint64_t EventRing::put(uint64_t position, const void* data, uint64_t size) {
  if (size == 0) return position;
  const uint64_t at = position % kRingBytes, first = std::min(size, kRingBytes - at);
  std::memcpy(bytes_ + at, data, first);
  std::memcpy(bytes_, static_cast<const std::byte*>(data) + first, size - first);
  return position + size;
}

uint64_t EventRing::get(uint64_t position, void* data, uint64_t size) const {
  const uint64_t at = position % kRingBytes, first = std::min(size, kRingBytes - at);
  std::memcpy(data, bytes_ + at, first);
  std::memcpy(static_cast<std::byte*>(data) + first, bytes_, size - first);
  return position + size;
}

void EventRing::write(EventHead head, std::string_view layout, std::string_view reason) {
  head.layout_bytes = std::min<uint64_t>(layout.size(), kMaxLayoutBytes) & 0x7fff;
  head.reason_bytes = static_cast<uint8_t>(std::min<uint64_t>(reason.size(), 255));
  uint64_t position = put(area_.written.load(std::memory_order_relaxed), &head, sizeof head);
  position = put(position, layout.data(), head.layout_bytes);
  area_.written.store(put(position, reason.data(), head.reason_bytes));
}

void EventRing::read_all(std::vector<ClientEvent>& events, std::vector<Id>& released, bool whole) {
  const uint64_t end = area_.written.load();
  uint64_t position = area_.read.load(std::memory_order_relaxed);
  if (position == end) return;
  // The distance check also ends the loop if a client has scribbled on its ring.
  while (position != end && end - position <= kRingBytes) {
    EventHead head;
    const uint64_t texts = get(position, &head, sizeof head);
    position = texts + head.layout_bytes + head.reason_bytes;
    if (head.type == EventType::kReleased) {
      released.push_back(head.id);
    } else if (whole || head.type != EventType::kImported || is_fallback(head)) {
      ClientEvent& event = events.emplace_back(ClientEvent{head, index_, {}, {}});
      if (!whole && !is_fallback(head)) continue;
      event.layout.resize(head.layout_bytes);
      event.reason.resize(head.reason_bytes);
      get(get(texts, event.layout.data(), head.layout_bytes), event.reason.data(),
          head.reason_bytes);
    }
  }
  area_.read.store(end);
}

}  // namespace bridge
