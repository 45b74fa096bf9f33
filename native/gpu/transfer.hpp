// Copies on a stream, and handles that turn ready when a stream has passed their last write.
// All of these call the driver, and throw DriverError. Only a copy of pageable memory, or one that
// finds the stream's queue full, waits for the stream.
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

// On a device, a run from the address zero is filled with zeros.
enum class Direction { kUpload, kDownload, kOnDevice };

struct Run {
  uint64_t to, from, size;  // addresses, on the host or the device as the direction says
};

// Copies tensor data. `hold` keeps both sides valid, and is dropped once the stream has passed what
// was queued, even if queuing the rest fails.
std::shared_ptr<Fence> copy(Device& device, Stream stream, Direction direction,
                            const std::vector<Run>& runs, Hold hold);

using Writer = std::pair<Device*, Stream>;

// Seals the buffers, of which the first is on a device, as a handle that imports wait for until all
// the writers have passed their queued work. If a context fails first, the handle is closed. `hold`
// keeps the buffers mapped until then.
HandleId seal_after(const std::vector<Writer>& writers, const std::vector<Buffer>& buffers,
                    const Descriptor& descriptor, const Lifetime& lifetime, const Trace& trace,
                    Hold hold);

// The handles of this process that are still waiting for their stream.
uint64_t seals_pending();

}  // namespace bridge::gpu
