// Copies on a stream, and handles that turn ready when a stream has passed their last write.
// All of these call the driver, and throw DriverError. None waits for the stream.
#pragma once

#include <chrono>
#include <condition_variable>
#include <vector>

#include "gpu/memory.hpp"

namespace bridge::gpu {

// Tells a waiting thread that a stream has passed a point.
class Fence {
 public:
  // False if the time ran out. Throws DriverError if the context has failed.
  bool wait(std::chrono::duration<double> timeout);
  void signal(const std::string& error);

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<std::string> error_;
};

enum class Direction { kUpload, kDownload, kOnDevice };

struct Run {
  uint64_t to, from, size;  // addresses, on the host or the device as the direction says
};

// Copies tensor data. `hold` keeps both sides valid, and is dropped once the stream has passed what
// was queued, even if queuing the rest fails.
std::shared_ptr<Fence> copy(Device& device, Stream stream, Direction direction,
                            const std::vector<Run>& runs, Hold hold);

// Seals the block as a handle that imports wait for until the stream has passed its queued work.
// If the context fails first, the handle is closed. `hold` keeps the block mapped until then.
HandleId seal_after(Device& device, Stream stream, const DeviceBlock& block,
                    const Descriptor& descriptor, const Lifetime& lifetime, const Trace& trace,
                    Hold hold);

// The handles of this process that are still waiting for their stream.
uint64_t seals_pending();

}  // namespace bridge::gpu
