#include "table/table.hpp"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "table/cache_index.hpp"

namespace bridge {
namespace {

constexpr uint64_t kLayout = BRIDGE_LAYOUT;       // from `layout.cmake`
constexpr uint64_t kSectionAlignment = 64 << 10;  // whole pages at any page size in use

constexpr uint64_t kReleaseCounts = 4096, kReleaseBytes = 2 << 20;  // each counts for such pieces

struct Header {
  uint64_t layout;  // first in every build
  Geometry geometry;
  std::atomic<uint32_t> liveness;
  Atomic marks_wanted;
  Atomic room_wanted;
  Atomic areas_used, slots_used, blocks_used, queues_used, levels_used;
  SegmentSet unwanted;
  alignas(64) Atomic asleep;
  alignas(64) Atomic last_generation;
  alignas(64) EventCount namings;
  Atomic name_buckets[kNameBuckets];
  Atomic page_releases[kReleaseCounts];
  RecentEndings endings;
};

constexpr uint64_t section(uint64_t bytes) {
  return (bytes + kSectionAlignment - 1) / kSectionAlignment * kSectionAlignment;
}

struct Offsets {
  explicit Offsets(const Geometry& geometry)
      : slots(section(sizeof(Header))),
        blocks(slots + section(geometry.entries * sizeof(Slot))),
        names(blocks + section(geometry.entries * sizeof(Block))),
        queues(names + section(kNames * sizeof(NameEntry))),
        caches(queues + section(kQueues * sizeof(Queue))),
        areas(caches + section(kCaches * sizeof(CacheCounts) +
                               CacheIndex::cells_for(geometry.entries) * sizeof(Atomic))),
        area_bytes(section(sizeof(ClientArea) + kRingBytes + (geometry.entries + 63) / 64 * 8)),
        end(areas + geometry.areas * area_bytes) {}
  uint64_t slots, blocks, names, queues, caches, areas, area_bytes, end;
};

Header& header_of(const Mapping& mapping) { return *reinterpret_cast<Header*>(mapping.data()); }

template <typename Visit>
void each_release_count(Header& header, uint64_t offset, uint64_t size, Visit visit) {
  const uint64_t first = offset / kReleaseBytes, last = (offset + size - 1) / kReleaseBytes;
  for (uint64_t piece = first; piece <= last && piece < first + kReleaseCounts; ++piece)
    visit(header.page_releases[piece % kReleaseCounts]);
}

}  // namespace

SlotBody Slot::load() const {
  uint64_t words[sizeof(SlotBody) / 8];
  for (size_t i = 0; i < std::size(words); ++i) words[i] = body[i].load(std::memory_order_relaxed);
  SlotBody value;
  std::memcpy(&value, words, sizeof value);
  return value;
}

void Slot::store(const SlotBody& value) {
  uint64_t words[sizeof(SlotBody) / 8];
  std::memcpy(words, &value, sizeof value);
  // A reader that sees any of these stores must also see that the state has moved on.
  std::atomic_thread_fence(std::memory_order_release);
  for (size_t i = 0; i < std::size(words); ++i) body[i].store(words[i], std::memory_order_relaxed);
}

UniqueFd Table::create(const Geometry& geometry) {
  if (geometry.entries >= Queue::kEnd || geometry.areas > 4096) {
    throw std::invalid_argument("the table holds under 2**24 entries, and at most 4096 areas");
  }
  UniqueFd fd = create_segment("bridge-control", Offsets(geometry).end);
  const Mapping mapping(fd.get(), 0, sizeof(Header), Access::kWrite);
  header_of(mapping).layout = kLayout;
  header_of(mapping).geometry = geometry;
  return fd;
}

Table::Table(int fd)
    : mapping_(fd, 0, file_size(fd), Access::kWrite), geometry_(header_of(mapping_).geometry) {
  const Offsets offsets(geometry_);
  if (header_of(mapping_).layout != kLayout || offsets.end > mapping_.size()) throw OtherBuild();
  slots_ = reinterpret_cast<Slot*>(mapping_.data() + offsets.slots);
  blocks_ = reinterpret_cast<Block*>(mapping_.data() + offsets.blocks);
  names_ = reinterpret_cast<NameEntry*>(mapping_.data() + offsets.names);
  queues_ = reinterpret_cast<Queue*>(mapping_.data() + offsets.queues);
  caches_ = reinterpret_cast<CacheCounts*>(mapping_.data() + offsets.caches);
  areas_offset_ = offsets.areas;
  area_bytes_ = offsets.area_bytes;
}

Atomic& Table::asleep() const { return header_of(mapping_).asleep; }

std::atomic<uint32_t>& Table::liveness() const { return header_of(mapping_).liveness; }

Atomic& Table::marks_wanted() const { return header_of(mapping_).marks_wanted; }

Atomic& Table::room_wanted() const { return header_of(mapping_).room_wanted; }

Atomic& Table::areas_used() const { return header_of(mapping_).areas_used; }

Atomic& Table::slots_used() const { return header_of(mapping_).slots_used; }

Atomic& Table::blocks_used() const { return header_of(mapping_).blocks_used; }

Atomic& Table::queues_used() const { return header_of(mapping_).queues_used; }

Atomic& Table::levels_used() const { return header_of(mapping_).levels_used; }

Atomic& Table::last_generation() const { return header_of(mapping_).last_generation; }

Atomic& Table::name_bucket(uint64_t hash) const {
  return header_of(mapping_).name_buckets[hash % kNameBuckets];
}

uint64_t Table::page_releases(uint64_t offset, uint64_t size) const {
  uint64_t sum = 0;
  each_release_count(header_of(mapping_), offset, size, [&](Atomic& count) { sum += count; });
  return sum;
}

void Table::count_page_release(uint64_t offset, uint64_t size) const {
  each_release_count(header_of(mapping_), offset, size, [](Atomic& count) { ++count; });
}

EventCount& Table::namings() const { return header_of(mapping_).namings; }

bool Table::notify(EventCount& count, Wake wake) const {
  const uint64_t listeners = count.notify(wake);
  for (uint64_t bits = listeners & EventCount::kPollers; bits; bits &= bits - 1) {
    const uint64_t areas = std::min(areas_used().load(), geometry_.areas);
    for (auto index = static_cast<uint32_t>(__builtin_ctzll(bits)); index < areas; index += 32)
      area(index).bell.notify();
  }
  return listeners & EventCount::kWorker;
}

SegmentSet& Table::unwanted() const { return header_of(mapping_).unwanted; }

ClientArea& Table::area(uint32_t index) const {
  return *reinterpret_cast<ClientArea*>(mapping_.data() + area_offset(index));
}

std::byte* Table::ring(uint32_t area) const {
  return mapping_.data() + area_offset(area) + sizeof(ClientArea);
}

Atomic& Table::pins(uint32_t area, uint32_t block_index) const {
  return reinterpret_cast<Atomic*>(ring(area) + kRingBytes)[block_index / 64];
}

RecentEndings& Table::endings() const { return header_of(mapping_).endings; }

Ending Table::ending_of(HandleId handle) const {
  if (!handle || !in_range(handle)) return Ending::kForeign;
  const uint64_t state = slot(handle).state.load();
  const bool is_its_state = make_id(index_of(handle), state) == handle;
  if (is_its_state && status_of(state) == Status::kClosed) return ending_in(state);
  return endings().find(handle);
}

Id Table::find(uint32_t index, uint64_t place) const {
  if (index >= geometry_.entries) return 0;
  const uint64_t state = slots_[index].state.load();
  const HandleId handle = make_id(index, state);
  return is_live(state, handle) && slots_[index].place.load() == place ? handle : 0;
}

Id Table::queued(ChannelId channel, uint64_t number) const {
  uint64_t cell = queue(channel).cell(number).load();
  if (cell == Queue::make_cell(number + Queue::kCells, Queue::kEnd))
    cell = queue(channel).under_end.load();
  if (!Queue::is_for(cell, number)) return 0;
  return find(Queue::slot_in(cell), make_place(Placed::kQueued, index_of(channel), number));
}

bool Table::place(HandleId handle, uint64_t place, uint64_t call) const {
  if (!in_range(handle)) return false;
  // By compare-and-swap, since the slot may pass to another handle at any moment.
  Slot& entry = slot(handle);
  uint64_t old_place = entry.place.load(), old_call = entry.call.load();
  return old_place && is_live(entry.state.load(), handle) &&
         (!call || entry.call.compare_exchange_strong(old_call, call)) &&
         entry.place.compare_exchange_strong(old_place, place);
}

void Table::touch(HandleId handle, bool is_hit) const {
  // By compare-and-swap, since the slot may pass to another handle at any moment.
  Slot& entry = slot(handle);
  uint64_t note = entry.call.load();
  if (!is_live(entry.state.load(), handle)) return;
  const uint64_t touched = make_note(now_ns(), true, note & kYields, hits_in(note) + is_hit);
  entry.call.compare_exchange_strong(note, touched);
}

uint64_t layout_hash() { return kLayout; }

bool Table::is_imported(uint32_t block_index, uint32_t except_area) const {
  const uint64_t importers = blocks_[block_index].importers.load();
  const uint64_t areas = std::min(areas_used().load(), geometry_.areas);
  for (uint64_t bits = importers; bits; bits &= bits - 1) {
    for (auto area = static_cast<uint32_t>(__builtin_ctzll(bits)); area < areas; area += 64) {
      if (area != except_area && pins(area, block_index).load() & pin_bit(block_index)) return true;
    }
  }
  return false;
}

std::optional<SlotContent> Table::read(HandleId handle, bool with_text) const {
  SlotBody body = slot(handle).load();
  const uint64_t layout_bytes = body.layout_bytes, details_bytes = body.details_bytes,
                 key_bytes = body.key_bytes;
  if (body.buffers == 0 || body.buffers > kMaxBuffers || layout_bytes > kMaxLayoutBytes ||
      slots_for(body.buffers, layout_bytes + details_bytes + key_bytes) > geometry_.entries) {
    return std::nullopt;
  }
  SlotContent content{body.producer, body.ttl_s, std::vector<BufferEntry>(body.buffers), {}, {}};
  uint64_t used = 0;  // of the text of `body`
  const auto read_text = [&](uint64_t size, auto consume) {
    while (size) {
      if (used == sizeof body.text) {
        if (body.next == 0 || !in_range(body.next)) return false;
        body = slot(content.extensions.emplace_back(body.next)).load();
        used = 0;
      }
      const uint64_t count = std::min(size, sizeof body.text - used);
      consume(body.text + used, count);
      used += count, size -= count;
    }
    return true;
  };
  const auto to_buffers = [at = reinterpret_cast<char*>(content.buffers.data())](
                              const char* text, uint64_t size) mutable {
    at = std::copy_n(text, size, at);
  };
  const auto to = [with_text](std::string& target) {
    return [with_text, &target](const char* text, uint64_t size) {
      if (with_text) target.append(text, size);
    };
  };
  if (!read_text(content.buffers.size() * sizeof(BufferEntry), to_buffers) ||
      !read_text(layout_bytes, to(content.descriptor.layout)) ||
      !read_text(details_bytes, to(content.descriptor.details)) ||
      !read_text(key_bytes, to(content.descriptor.key))) {
    return std::nullopt;
  }
  for (const BufferEntry& buffer : content.buffers) {
    if (!in_range(buffer.block)) return std::nullopt;
  }
  return content;
}

void Table::write(const SlotId* slots, uint64_t producer, double ttl_s, const BufferEntry* buffers,
                  size_t count, const Descriptor& descriptor) const {
  const auto& [layout, details, key] = descriptor;
  SlotBody body{0,
                producer,
                ttl_s,
                count & 0x7ff,
                layout.size() & 0x1fff,
                details.size() & 0x7ffffff,
                key.size() & 0x1fff,
                {}};
  if (!count || count > kMaxBuffers)
    throw std::invalid_argument("a handle has no buffer, or too many");
  if (layout.size() > kMaxLayoutBytes || body.details_bytes != details.size() ||
      body.key_bytes != key.size()) {
    throw std::invalid_argument("the descriptor is too long");
  }
  size_t used = 0;  // of the text of `body`
  const std::string_view entries(reinterpret_cast<const char*>(buffers), count * sizeof *buffers);
  for (std::string_view text :
       std::initializer_list<std::string_view>{entries, layout, details, key}) {
    while (!text.empty()) {
      if (used == sizeof body.text) {
        body.next = slots[1];
        slot(*slots++).store(body);
        used = 0;
      }
      const size_t size = text.copy(body.text + used, sizeof body.text - used);
      text.remove_prefix(size);
      used += size;
    }
  }
  body.next = 0;
  slot(*slots).store(body);
}

}  // namespace bridge
