#include "gpu/recorder.hpp"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <new>
#include <utility>

namespace bridge::gpu {
namespace {

// A callback is given a token, not a pointer: a cell's index and the state that it was armed with.
// So one that comes after its mark was written off, or twice, as from a graph, finds nothing.
struct Cell {
  std::atomic<uint64_t> state;  // the generation, times four, plus a status
  std::atomic<Device*> device;
  Recorder* recorder;
  Mark* mark;
};
enum : uint64_t { kFree, kBusy, kArmed, kStates = 4 };

Cell cells[Recorder::kMaxPending];
std::atomic<uint32_t> cells_taken{0}, cursor{0};
std::atomic<Recorder*> newest_recorder{nullptr};

static_assert(sizeof(void*) == 8, "a token needs 64 bits");

Cell* take_cell() {
  if (cells_taken.fetch_add(1) >= Recorder::kMaxPending) {
    --cells_taken;
    return nullptr;
  }
  while (true) {
    Cell& cell = cells[cursor.fetch_add(1, std::memory_order_relaxed) % Recorder::kMaxPending];
    uint64_t seen = cell.state.load();
    if (seen % kStates == kFree && cell.state.compare_exchange_strong(seen, seen + kBusy)) {
      return &cell;
    }
  }
}

// The cell's recorder and mark, for the one caller that finds it armed with this state.
std::pair<Recorder*, Mark*> disarm(Cell& cell, uint64_t armed) {
  const uint64_t base = armed - kArmed;
  if (armed % kStates != kArmed || !cell.state.compare_exchange_strong(armed, base + kBusy)) {
    return {};
  }
  const std::pair found(cell.recorder, cell.mark);
  cell.state.store(base + kStates);
  --cells_taken;
  return found;
}

constexpr uint64_t weight(uint64_t size) { return uint64_t{1} << 32 | (sizeof(Mark) + size); }

}  // namespace

Marks::~Marks() {
  while (first_) std::free(std::exchange(first_, first_->next));
}

Recorder::Recorder(uint64_t max_marks, uint64_t max_pending)
    : max_marks_(max_marks), max_pending_(max_pending) {}

Recorder& Recorder::create(uint64_t max_marks, uint64_t max_pending) {
  auto* recorder = new Recorder(max_marks, max_pending);
  while (!newest_recorder.compare_exchange_weak(recorder->older_, recorder)) {
  }
  if (!recorder->older_) pthread_atfork(nullptr, nullptr, after_fork_in_child);
  return *recorder;
}

void Recorder::after_fork_in_child() {
  // The marks are left where they are: freeing them would only copy the parent's pages.
  for (Recorder* self = newest_recorder; self; self = self->older_) {
    self->newest_ = nullptr;
    self->held_ = self->pending_ = self->dropped_ = self->lost_ = 0;
  }
  cells_taken = 0;
}

Mark* Recorder::admit(std::string_view bytes) {
  uint64_t held = held_.load();
  do {
    if (held >> 32 >= max_marks_ || (held & 0xffffffff) + sizeof(Mark) + bytes.size() > kMaxBytes) {
      ++dropped_;
      return nullptr;
    }
  } while (!held_.compare_exchange_weak(held, held + weight(bytes.size())));
  void* memory = std::malloc(sizeof(Mark) + bytes.size());
  if (!memory) {
    held_ -= weight(bytes.size());
    throw std::bad_alloc();
  }
  Mark* mark = new (memory) Mark{nullptr, 0, static_cast<uint32_t>(bytes.size())};
  bytes.copy(reinterpret_cast<char*>(mark + 1), bytes.size());
  return mark;
}

void Recorder::discard(Mark* mark) {
  held_ -= weight(mark->size);
  std::free(mark);
}

void Recorder::stamp(Mark* mark) {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  mark->time_ns = std::chrono::nanoseconds(now).count();
  mark->next = newest_.load(std::memory_order_relaxed);
  while (!newest_.compare_exchange_weak(mark->next, mark)) {
  }
}

void Recorder::record(std::string_view bytes) {
  if (Mark* mark = admit(bytes)) stamp(mark);
}

void Recorder::record(Device& device, Stream stream, std::string_view bytes) {
  const Scope scope(device);
  scope.refuse_capture(stream);
  Mark* mark = admit(bytes);
  if (!mark) return;
  Cell* cell = pending_.load() < max_pending_ ? take_cell() : nullptr;
  if (!cell) {
    discard(mark);
    ++dropped_;
    return;
  }
  cell->device = &device;
  cell->recorder = this;
  cell->mark = mark;
  ++pending_;
  const uint64_t armed = cell->state.fetch_add(kArmed - kBusy) + kArmed - kBusy;
  const uint64_t token = armed * kMaxPending + static_cast<uint64_t>(cell - cells);
  try {
    scope.driver.call(&Calls::launch, stream, &on_stream, reinterpret_cast<void*>(token));
  } catch (...) {
    if (!disarm(*cell, armed).second) return;  // another thread has just counted it as lost
    discard(mark);
    --pending_;
    throw;
  }
}

void Recorder::on_stream(void* token) {
  const auto value = reinterpret_cast<uint64_t>(token);
  if (const auto [self, mark] = disarm(cells[value % kMaxPending], value / kMaxPending); mark) {
    self->stamp(mark);
    --self->pending_;
  }
}

Marks Recorder::drain() {
  Mark* oldest = nullptr;
  uint64_t total = 0;
  for (Mark* mark = newest_.exchange(nullptr); mark;) {
    total += weight(mark->size);
    Mark* older = std::exchange(mark->next, oldest);
    oldest = std::exchange(mark, older);
  }
  held_ -= total;
  return Marks(oldest);
}

void Recorder::write_off_failed() {
  if (cells_taken.load() == 0 || Driver::forked()) return;
  for (Device& device : Driver::get().devices()) {
    if (!device.has_failed()) continue;
    for (Cell& cell : cells) {
      const uint64_t seen = cell.state.load();
      if (cell.device.load() != &device) continue;
      if (const auto [self, mark] = disarm(cell, seen); mark) {
        self->discard(mark);
        ++self->lost_;
        --self->pending_;
      }
    }
  }
}

Recorder::Counts Recorder::counts() const {
  const uint64_t pending = pending_.load(), held = held_.load() >> 32;
  return {pending, held - std::min(held, pending), dropped_.load(), lost_.load()};
}

}  // namespace bridge::gpu
