#include "gpu/transfer.hpp"

#include <atomic>

#include "gpu/background.hpp"

namespace bridge::gpu {
namespace {

std::atomic<uint64_t> pending_seals{0};

void queue(const Driver& driver, Stream stream, Direction direction, const Run& run) {
  if (direction == Direction::kUpload) {
    driver.call(&Calls::upload, run.to, reinterpret_cast<const void*>(run.from), run.size, stream);
  } else if (direction == Direction::kDownload) {
    driver.call(&Calls::download, reinterpret_cast<void*>(run.to), run.from, run.size, stream);
  } else {
    driver.call(&Calls::copy, run.to, run.from, run.size, stream);
  }
}

}  // namespace

bool Fence::wait(std::chrono::duration<double> timeout) {
  std::unique_lock lock(mutex_);
  if (!changed_.wait_for(lock, timeout, [&] { return error_.has_value(); })) return false;
  if (!error_->empty()) throw DriverError("the GPU failed during the copy: " + *error_);
  return true;
}

void Fence::signal(const std::string& error) {
  const std::lock_guard lock(mutex_);
  error_ = error;
  changed_.notify_all();
}

std::shared_ptr<Fence> copy(Device& device, Stream stream, Direction direction,
                            const std::vector<Run>& runs, Hold hold) {
  const Scope scope(device);
  scope.refuse_capture(stream);
  auto fence = std::make_shared<Fence>();
  const Action release = [fence, shared = std::make_shared<Hold>(std::move(hold))](auto& error) {
    shared->reset();  // first, so that whoever waits finds it released
    fence->signal(error);
    return true;
  };
  try {
    for (const Run& run : runs) {
      if (run.size) queue(scope.driver, stream, direction, run);
    }
    Checkpoint(device, stream).then(release);
  } catch (...) {
    after_stream(device, stream, release);
    throw;
  }
  return fence;
}

HandleId seal_after(Device& device, Stream stream, const DeviceBlock& block,
                    const Descriptor& descriptor, const Lifetime& lifetime, const Trace& trace,
                    Hold hold) {
  const Scope scope(device);
  scope.refuse_capture(stream);
  Handles& handles = block.pin->attachment->handles;
  if (scope.driver.attempt(&Calls::stream_query, stream) == 0)
    return handles.seal({block}, descriptor, lifetime, trace);
  Checkpoint checkpoint(device, stream);
  const HandleId handle = handles.seal({block}, descriptor, lifetime, trace, Status::kPending);
  ++pending_seals;
  // The pin outlasts a close, since the stream may still be writing.
  checkpoint.then([block, hold, handle](const std::string& error) {
    Handles& own = block.pin->attachment->handles;
    if (error.empty()) {
      own.make_ready(handle);
    } else {
      own.close_regardless(handle, "abandoned");
    }
    --pending_seals;
    return true;
  });
  return handle;
}

uint64_t seals_pending() { return Driver::forked() ? 0 : pending_seals.load(); }

}  // namespace bridge::gpu
