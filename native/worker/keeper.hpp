// The worker's side of the table: it lends and frees slots and blocks, scans
// the pin boards and drains the rings. It decides nothing. Use it from one thread.
#pragma once

#include <optional>
#include <vector>

#include "ring.hpp"
#include "segments.hpp"

namespace bridge {

struct Sealed {
  State state;
  SlotContent content;
};

struct Drained {
  std::vector<Note> notes;       // transfers, by start time
  std::vector<Ticket> released;  // blocks that lost a pin
  std::vector<uint32_t> left;    // boards whose client has disconnected
  bool rescan = false, unnoted = false;
};

class Keeper {
 public:
  explicit Keeper(const Segments& segments) : segments_(segments), control_(segments.control) {}

  int control_fd() const { return segments_.control_fd.get(); }
  int arena_fd() const { return segments_.arena_fd.get(); }
  const Control& control() const { return control_; }

  void open_board(uint32_t board);
  void close_board(uint32_t board);  // drops its pins; its process must have let go of it
  const std::vector<uint32_t>& boards() const { return boards_; }
  uint64_t board_pid(uint32_t board) const;
  int32_t board_rank(uint32_t board) const;

  Ticket lend_slot(uint32_t index, uint32_t board);
  void free_slot(Ticket slot);
  Ticket slot_at(uint32_t index) const;  // with its present generation
  std::optional<Sealed> inspect(Ticket slot,
                                bool with_text) const;  // nothing unless it has been sealed
  bool is_sealed(Ticket slot) const;

  Ticket lend_block(uint32_t index, uint32_t board, uint64_t offset, uint64_t size, bool cold);
  bool revoke_block(Ticket block);               // unless it has been claimed
  void hand_over(Ticket block, uint32_t board);  // one that only the worker holds, as a new loan

  // Those that are neither on loan nor on any board. Freeing one fails if its word changes.
  using Unpinned = std::pair<uint32_t, uint64_t>;  // index and word
  std::vector<Unpinned> unpinned(std::vector<uint32_t> indexes) const;
  bool free_block(uint32_t index, uint64_t word);
  std::vector<Ticket> pinned_by(uint32_t board) const;

  // GPU segments. A client opens one only while it pins a block in it.
  bool is_mapped(uint32_t segment) const;
  bool maps_any(uint32_t board) const;
  void want_back(uint32_t segment, bool wanted);

  void want_marks(bool wanted) { control_.marks_wanted().store(wanted); }

  void want_room(bool wanted) { control_.room_wanted().store(wanted); }

  Drained drain(bool to_publish);  // if not, the notes only say where to look

  // Asks clients to ring for their next note. False, and no such request, if one is waiting.
  bool doze();
  void wake() { control_.asleep().store(0); }

  // See `Ledger::recover`. The last two say how far the last worker had got with a step.
  void recover(const std::vector<uint32_t>& boards);
  uint32_t slots_used() const { return static_cast<uint32_t>(control_.slots_used().load()); }
  uint32_t blocks_used() const { return static_cast<uint32_t>(control_.blocks_used().load()); }
  bool was_sealed(Ticket slot) const;
  bool was_closed_by_worker(Ticket handle) const;

 private:
  uint32_t checked_board(uint32_t board) const;
  Ticket checked(Ticket ticket) const;

  const Segments& segments_;
  const Control& control_;
  std::vector<uint32_t> boards_;  // oldest first
};

}  // namespace bridge
