// A client's ring of notes to the worker: one writer, one reader, records of varying length.
// The table never depends on a note's content; a note only says where to look, and what to publish.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "control.hpp"

namespace bridge {

enum class NoteType : uint8_t { kReleased, kExported, kImported, kClosed };

struct NoteHead {
  Ticket ticket;  // a block for kReleased, otherwise a handle
  uint64_t started_ns;
  uint64_t duration_ns;
  uint64_t correlation;
  uint16_t layout_bytes;
  uint8_t reason_bytes;
  NoteType type;
  uint32_t thread;
};

struct Note {
  NoteHead head;
  uint32_t board;
  std::string layout;
  std::string reason;
};

constexpr bool is_fallback(const NoteHead& head) {
  return head.reason_bytes && head.type != NoteType::kClosed;
}

constexpr uint64_t kMaxNoteBytes = sizeof(NoteHead) + kMaxLayoutBytes + 255;

// Borrows the control segment. The caller keeps writers, and readers, to one at a time.
class RingView {
 public:
  RingView(const Control& control, uint32_t board)
      : board_(control.board(board)), bytes_(control.ring(board)), index_(board) {}

  uint64_t used() const { return board_.written.load() - board_.read.load(); }

  // The caller has checked `used`. A note is invisible until it is whole.
  void write(NoteHead head, std::string_view layout, std::string_view reason);

  // Adds to both. Without `whole`, only fallbacks have their texts, and other imports are left out.
  void read_all(std::vector<Note>& notes, std::vector<Ticket>& released, bool whole);

 private:
  uint64_t put(uint64_t position, const void* data, uint64_t size);
  uint64_t get(uint64_t position, void* data, uint64_t size) const;

  Board& board_;
  std::byte* bytes_;
  uint32_t index_;
};

}  // namespace bridge
