// How an attachment crosses a fork.
//
// The mutex is held from before the fork until after it, so the child's pins are exactly those that
// its memory shows, whatever other threads were doing. A child that has a seat gets them on its own
// board. For one that has none, the parent keeps them until the child closes a pipe, by ending or
// by taking a seat. Until then the child keeps the parent's socket open, in case the parent dies.
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <tuple>

#include "attachment.hpp"

namespace bridge {

void Attachment::prepare_fork(Seat seat) {
  const Lock lock(mutex());
  heirs_[std::this_thread::get_id()] = std::move(seat);
}

void Attachment::take_seat(Seat seat) {
  const Lock lock(mutex());
  if (!severed_) return;  // another thread was first
  copy_pins_to(seat.board);
  sit_in(std::move(seat));
}

bool Attachment::pins_host_memory() const {
  return !held_.empty() && !segment_of(held_.begin()->first);
}

void Attachment::copy_pins_to(uint32_t board) {
  for (const auto& [offset, held] : held_) {
    if (segment_of(offset)) break;
    const uint32_t index = index_of(held.block);
    control_.block(held.block).forbid_renewal();
    control_.pins(board, index).fetch_or(Control::pin_bit(index));
  }
}

void Attachment::sit_in(Seat seat) {
  seat_ = std::move(seat);
  to_parent_.reset();
  control_.board(seat_.board).pid.store(static_cast<uint64_t>(getpid()));
  severed_ = false;
  if (left_) signal_left();
}

void Attachment::before_fork() {
  mutex().lock();
  for (Attachment* self : registered()) {
    const auto heir = self->heirs_.find(std::this_thread::get_id());
    if (heir != self->heirs_.end()) {
      self->copy_pins_to(heir->second.board);
    } else if (self->keeps_pins_for_child()) {
      std::tie(self->from_child_, self->to_parent_) = make_pipe();
    }
  }
}

bool Attachment::keeps_pins_for_child() const {
  return children_keep_views && seat_.socket && !severed_ && pins_host_memory();
}

void Attachment::after_fork_in_parent() {
  for (Attachment* self : registered()) {
    if (self->heirs_.erase(std::this_thread::get_id()) || !self->keeps_pins_for_child()) continue;
    self->to_parent_.reset();
    auto* const pins = new std::vector<std::unique_ptr<Pin>>;
    for (const auto& [offset, held] : self->held_) {
      if (segment_of(offset)) break;
      self->control_.block(held.block).forbid_renewal();
      self->hold(*pins->emplace_back(std::make_unique<Pin>(self->shared_from_this())), held.block);
    }
    // With no pipe or no thread, the pins stay for as long as this process does.
    if (!self->from_child_) continue;
    try {
      thread_without_signals([pins, pipe = self->from_child_.get()] {
        char byte;
        while (read(pipe, &byte, 1) < 0 && errno == EINTR) {
        }
        ::close(pipe);
        delete pins;
      }).detach();
      self->from_child_.release();
    } catch (const std::system_error&) {
      self->from_child_.reset();
    }
  }
  mutex().unlock();
}

void Attachment::after_fork_in_child() {
  for (Attachment* self : registered()) {
    const auto heir = self->heirs_.find(std::this_thread::get_id());
    self->from_child_.reset();
    if (heir != self->heirs_.end()) {
      self->sit_in(std::move(heir->second));
    } else if (!self->severed_) {
      if (!self->keeps_pins_for_child()) self->seat_.socket.reset();  // or it would hide a death
      self->severed_ = true;
    }
    self->heirs_.clear();
    self->held_.erase(self->held_.lower_bound(segment_start(1)), self->held_.end());
    self->recent_.clear();
    self->slots_.clear();
    self->ranked_ = false;
    ++self->forks_;
  }
  forget_thread_id();
  mutex().unlock();
}

}  // namespace bridge
