#include "control.hpp"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace bridge {
namespace {

constexpr uint64_t kLayout = BRIDGE_LAYOUT;       // from `layout.cmake`
constexpr uint64_t kSectionAlignment = 64 << 10;  // whole pages at any page size in use

struct Header {
  uint64_t layout;  // first in every build
  Geometry geometry;
  std::atomic<uint32_t> pulse;
  Word marks_wanted;
  Word room_wanted;
  Word boards_used, slots_used, blocks_used, queues_used;
  SegmentSet unwanted;
  alignas(64) Word asleep;
};

constexpr uint64_t section(uint64_t bytes) {
  return (bytes + kSectionAlignment - 1) / kSectionAlignment * kSectionAlignment;
}

struct Offsets {
  explicit Offsets(const Geometry& geometry)
      : slots(section(sizeof(Header))),
        blocks(slots + section(geometry.entries * sizeof(Slot))),
        names(blocks + section(geometry.entries * sizeof(Block))),
        queues(names + section(kNames * sizeof(Word))),
        boards(queues + section(kQueues * sizeof(Queue))),
        board_bytes(section(sizeof(Board) + kRingBytes + (geometry.entries + 63) / 64 * 8)),
        end(boards + geometry.boards * board_bytes) {}
  uint64_t slots, blocks, names, queues, boards, board_bytes, end;
};

Header& header_of(const Mapping& mapping) { return *reinterpret_cast<Header*>(mapping.data()); }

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
  // A reader that sees any of these stores must also see that the word has moved on.
  std::atomic_thread_fence(std::memory_order_release);
  for (size_t i = 0; i < std::size(words); ++i) body[i].store(words[i], std::memory_order_relaxed);
}

UniqueFd Control::create(const Geometry& geometry) {
  if (geometry.entries >= Queue::kEnd || geometry.boards > 4096) {
    throw std::invalid_argument("the table holds under 2**24 entries, and at most 4096 boards");
  }
  UniqueFd fd = create_segment("bridge-control", Offsets(geometry).end);
  const Mapping mapping(fd.get(), 0, sizeof(Header), Access::kWrite);
  header_of(mapping).layout = kLayout;
  header_of(mapping).geometry = geometry;
  return fd;
}

Control::Control(int fd)
    : mapping_(fd, 0, file_size(fd), Access::kWrite), geometry_(header_of(mapping_).geometry) {
  const Offsets offsets(geometry_);
  if (header_of(mapping_).layout != kLayout || offsets.end > mapping_.size()) throw OtherBuild();
  slots_ = reinterpret_cast<Slot*>(mapping_.data() + offsets.slots);
  blocks_ = reinterpret_cast<Block*>(mapping_.data() + offsets.blocks);
  names_ = reinterpret_cast<Word*>(mapping_.data() + offsets.names);
  queues_ = reinterpret_cast<Queue*>(mapping_.data() + offsets.queues);
  boards_offset_ = offsets.boards;
  board_bytes_ = offsets.board_bytes;
}

Word& Control::asleep() const { return header_of(mapping_).asleep; }

std::atomic<uint32_t>& Control::pulse() const { return header_of(mapping_).pulse; }

Word& Control::marks_wanted() const { return header_of(mapping_).marks_wanted; }

Word& Control::room_wanted() const { return header_of(mapping_).room_wanted; }

Word& Control::boards_used() const { return header_of(mapping_).boards_used; }

Word& Control::slots_used() const { return header_of(mapping_).slots_used; }

Word& Control::blocks_used() const { return header_of(mapping_).blocks_used; }

Word& Control::queues_used() const { return header_of(mapping_).queues_used; }

SegmentSet& Control::unwanted() const { return header_of(mapping_).unwanted; }

Board& Control::board(uint32_t index) const {
  return *reinterpret_cast<Board*>(mapping_.data() + board_offset(index));
}

std::byte* Control::ring(uint32_t board) const {
  return mapping_.data() + board_offset(board) + sizeof(Board);
}

Word& Control::pins(uint32_t board, uint32_t block_index) const {
  return reinterpret_cast<Word*>(ring(board) + kRingBytes)[block_index / 64];
}

Ticket Control::find(uint32_t index, uint64_t place) const {
  if (index >= geometry_.entries) return 0;
  const uint64_t word = slots_[index].word.load();
  const Ticket handle = make_ticket(index, word);
  return is_live(word, handle) && slots_[index].place.load() == place ? handle : 0;
}

Ticket Control::queued(Ticket channel, uint64_t number) const {
  uint64_t cell = queue(channel).cell(number).load();
  if (cell == Queue::make_cell(number + Queue::kCells, Queue::kEnd))
    cell = queue(channel).under_end.load();
  if (!Queue::is_for(cell, number)) return 0;
  return find(Queue::slot_in(cell), make_place(Placed::kQueued, index_of(channel), number));
}

bool Control::place(Ticket handle, uint64_t place, uint64_t call) const {
  if (!in_range(handle)) return false;
  // By swaps, since the slot may pass to another handle at any moment.
  Slot& entry = slot(handle);
  uint64_t old_place = entry.place.load(), old_call = entry.call.load();
  return old_place && is_live(entry.word.load(), handle) &&
         (!call || entry.call.compare_exchange_strong(old_call, call)) &&
         entry.place.compare_exchange_strong(old_place, place);
}

bool Control::is_imported(uint32_t block_index, uint32_t except_board) const {
  const uint64_t importers = blocks_[block_index].importers.load();
  const uint64_t boards = std::min(boards_used().load(), geometry_.boards);
  for (uint64_t bits = importers; bits; bits &= bits - 1) {
    for (auto board = static_cast<uint32_t>(__builtin_ctzll(bits)); board < boards; board += 64) {
      if (board != except_board && pins(board, block_index).load() & pin_bit(block_index))
        return true;
    }
  }
  return false;
}

std::optional<SlotContent> Control::read(Ticket handle, bool with_text) const {
  SlotContent content{slot(handle).load(), {}, {}};
  const uint64_t total = uint64_t{content.head.layout_bytes} + content.head.details_bytes;
  if (!in_range(content.head.block) || content.head.layout_bytes > kMaxLayoutBytes ||
      slots_for(total) > geometry_.entries) {
    return std::nullopt;
  }
  std::string& text = content.descriptor.details;
  uint64_t left = total;
  for (SlotBody body = content.head;; body = slot(body.next).load()) {
    const uint64_t size = std::min<uint64_t>(left, sizeof body.text);
    if (with_text) text.append(body.text, size);
    if (!(left -= size)) break;
    if (body.next == 0 || !in_range(body.next)) return std::nullopt;
    content.extensions.push_back(body.next);
  }
  content.descriptor.layout = text.substr(0, content.head.layout_bytes);
  text.erase(0, content.head.layout_bytes);
  return content;
}

}  // namespace bridge
