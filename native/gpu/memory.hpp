// Device memory: a client's view of the worker's segments, and private allocations.
// Functions that take a Device call the driver. Destructors never do: they leave it to the cleanup
// thread.
#pragma once

#include <map>
#include <memory>
#include <optional>

#include "gpu/background.hpp"
#include "session/attachment.hpp"

namespace bridge::gpu {

constexpr uint64_t kAlignment = 256;  // what the driver's own allocations have, and kernels assume

// Bytes on a device. Once the last owner has dropped it, the memory is held until every stream that
// it was used on has passed the work queued so far.
class DeviceMemory {
 public:
  DeviceMemory(Device& on, Address start, uint64_t bytes, Hold hold)
      : device(on), address(start), size(bytes), hold_(std::move(hold)) {}
  DeviceMemory(const DeviceMemory&) = delete;
  DeviceMemory& operator=(const DeviceMemory&) = delete;
  ~DeviceMemory();

  // The stream must exist until then. `keep`, if set, sees to that. Makes no driver call.
  void use_on(Stream stream, Hold keep);
  // Has a stream wait for the work that is queued on each of those. Calls the driver.
  void order_after_uses(Stream stream);

  Device& device;
  const Address address;
  const uint64_t size;

 private:
  Hold hold_;
  std::mutex mutex_;
  std::map<Stream, Hold> streams_;
};

using DeviceMemoryPtr = std::shared_ptr<DeviceMemory>;

// Uninitialised, and usable on the device's own stream, or on any other once that has passed here.
DeviceMemoryPtr allocate(Device& device, uint64_t size);

// For a user whose stream is not known: the same bytes, but once the result has been dropped,
// `await_dropped` gives them back, for its caller to keep until that user's work is done.
DeviceMemoryPtr report_when_dropped(DeviceMemoryPtr memory);
std::vector<DeviceMemoryPtr> await_dropped();

// The block, if its segment is open in this process.
DeviceMemoryPtr map_block(const DeviceBlock& block);

// Opens the block's segment. It stays open until nothing uses it and either the worker wants it
// back or the client has left.
DeviceMemoryPtr map_block(const DeviceBlock& block, Device& device, const IpcHandle& handle,
                          uint64_t segment_bytes);

// A recent block of that client's on that device, if nothing holds it any more.
std::optional<DeviceBlock> renew(Attachment& attachment, Device& device, uint64_t size,
                                 bool staging);

// Pins the block that holds these bytes, if this process holds it in that attachment's arena.
using Located = std::pair<DeviceBlock, DeviceMemoryPtr>;
std::optional<Located> locate(Attachment& attachment, Address address, uint64_t size);

// The worker's side: an allocation that other processes can open. Free it once none has it open.
std::pair<Address, IpcHandle> create_segment(Device& device, uint64_t size);
void free_segment(Device& device, Address address);

bool is_allocated(Device& device, Address address);

}  // namespace bridge::gpu
