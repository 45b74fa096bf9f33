// How an attachment crosses a fork.
//
// The mutex is held from before the fork until after it, so the child's pins are exactly those that
// its memory shows, whatever other threads were doing. A child that has a grant gets them in its
// own client area. For one that has none, the parent keeps them until the child closes a pipe, by
// ending or by reattaching. Until then the child keeps the parent's socket open, in case the parent
// dies.
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <tuple>

#include "session/attachment.hpp"

namespace bridge {
namespace {

void copy_pins(const Attachment& attachment, uint32_t area) {
  for (const BlockId block : attachment.pins.host_blocks()) {
    attachment.table.block(block).forbid_renewal();
    attachment.table.pins(area, index_of(block)).fetch_or(Table::pin_bit(index_of(block)));
  }
}

}  // namespace

void Attachment::prepare_fork(AttachGrant grant) {
  const Lock lock(mutex());
  child_grants_[std::this_thread::get_id()] = std::move(grant);
}

void Attachment::reattach(AttachGrant grant) {
  const Lock lock(mutex());
  if (!severed_) return;  // another thread was first
  copy_pins(*this, grant.area);
  use_grant(std::move(grant));
}

void Attachment::use_grant(AttachGrant grant) {
  grant_ = std::move(grant);
  to_parent_.reset();
  area().pid.store(static_cast<uint64_t>(getpid()));
  severed_ = false;
  if (left_) signal_left();
}

bool Attachment::keeps_pins_for_child() const {
  return children_keep_views && grant_.socket && !severed_ && !pins.host_blocks().empty();
}

void Attachment::before_fork() {
  mutex().lock();
  for (Attachment* self : registered()) {
    const auto grant = self->child_grants_.find(std::this_thread::get_id());
    if (grant != self->child_grants_.end()) {
      copy_pins(*self, grant->second.area);
    } else if (self->keeps_pins_for_child()) {
      std::tie(self->from_child_, self->to_parent_) = make_pipe();
    }
  }
}

void Attachment::after_fork_in_parent() {
  for (Attachment* self : registered()) {
    if (self->child_grants_.erase(std::this_thread::get_id()) || !self->keeps_pins_for_child())
      continue;
    self->to_parent_.reset();
    auto* const kept = new std::vector<std::unique_ptr<Pin>>;
    for (const BlockId block : self->pins.host_blocks()) {
      self->table.block(block).forbid_renewal();
      self->pins.hold(*kept->emplace_back(std::make_unique<Pin>(*self)), block);
    }
    // With no pipe or no thread, the pins stay for as long as this process does.
    if (!self->from_child_) continue;
    try {
      thread_without_signals([kept, pipe = self->from_child_.get()] {
        char byte;
        while (read(pipe, &byte, 1) < 0 && errno == EINTR) {
        }
        ::close(pipe);
        delete kept;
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
    const auto grant = self->child_grants_.find(std::this_thread::get_id());
    self->from_child_.reset();
    if (grant != self->child_grants_.end()) {
      self->use_grant(std::move(grant->second));
    } else if (!self->severed_) {
      if (!self->keeps_pins_for_child()) self->grant_.socket.reset();  // or it would hide a death
      self->severed_ = true;
    }
    self->child_grants_.clear();
    self->pins.forget_device_blocks();
    self->loans.after_fork();
    self->events.after_fork();
    ++self->forks_;
  }
  mutex().unlock();
}

}  // namespace bridge
