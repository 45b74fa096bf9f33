#include "gpu/driver.hpp"

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <memory>

namespace bridge::gpu {
namespace {

// HIP's structs and constants are as `calls.hpp` has them from version 6.
constexpr std::pair<Platform, const char*> kLibraries[] = {{Platform::kCuda, "libcuda.so.1"},
                                                           {Platform::kHip, "libamdhip64.so.7"},
                                                           {Platform::kHip, "libamdhip64.so.6"},
                                                           {Platform::kHip, "libamdhip64.so"}};
constexpr const char* kForkedText =
    "this process was forked after its parent had used the GPU; start it with 'spawn' instead";

std::atomic<Driver*> instance{nullptr};
std::atomic<bool> is_forked{false};

template <typename Signature>
void resolve(Call<Signature>& call, void* library, const char* name) {
  call = {name, reinterpret_cast<Signature*>(dlsym(library, name))};
}

}  // namespace

Driver& Driver::get() {
  if (forked()) throw DriverError(kForkedText);
  if (Driver* driver = instance.load()) return *driver;
  std::string failure;
  for (const int only_if_loaded : {RTLD_NOLOAD, 0}) {
    for (const auto& [platform, name] : kLibraries) {
      void* library = dlopen(name, RTLD_LAZY | only_if_loaded);
      if (!library) continue;
      try {
        // No lock: a fork would inherit it held. Of two threads, one discards its table.
        std::unique_ptr<Driver> driver(new Driver(platform, library, name));
        Driver* first = nullptr;
        if (!instance.compare_exchange_strong(first, driver.get())) return *first;
        pthread_atfork(nullptr, nullptr, [] { is_forked = true; });
        return *driver.release();
      } catch (const DriverError& error) {
        if (failure.empty()) failure = std::string(name) + " has no usable GPU: " + error.what();
      }
    }
  }
  throw DriverError(failure.empty()
                        ? "no GPU driver was found: neither libcuda.so.1 nor libamdhip64.so loads"
                        : failure);
}

bool Driver::forked() { return is_forked.load(std::memory_order_relaxed); }

bool Driver::thread_has_cuda_context() {
  void* library = forked() ? nullptr : dlopen(kLibraries[0].second, RTLD_LAZY | RTLD_NOLOAD);
  if (!library) return false;
  decltype(Calls::context_device) call;
  resolve(call, library, "cuCtxGetDevice");
  int device = 0;
  const bool has_context = call.function && call.function(&device) == 0;
  dlclose(library);
  return has_context;
}

Driver::Driver(Platform platform, void* handle, const char* library)
    : platform_(platform), library_(library) {
  const bool is_cuda = platform == Platform::kCuda;
#define BRIDGE_SHARED(member, cuda, hip, ...) \
  resolve(calls_.member, handle, is_cuda ? #cuda : #hip);
#define BRIDGE_OWN(member, name, ...) resolve(calls_.member, handle, #name);
  BRIDGE_SHARED_CALLS(BRIDGE_SHARED)
  if (is_cuda) {
    BRIDGE_CUDA_CALLS(BRIDGE_OWN)
  } else {
    BRIDGE_HIP_CALLS(BRIDGE_OWN)
  }
  int count = 0;
  call(&Calls::init, 0u);
  call(&Calls::version, &version_);
  call(&Calls::device_count, &count);
  if (count <= 0) throw DriverError("none is visible");
  for (int ordinal = 0; ordinal < count; ++ordinal) devices_.emplace_back(*this, ordinal);
}

std::string Driver::describe(int status) const {
  if (status == kForked) return kForkedText;
  if (status == kMissing) return "the driver is too old to have it";
  const char* name = nullptr;
  attempt(&Calls::error_name, status, &name);
  return std::string(name ? name : "error") + " (" + std::to_string(status) + ")";
}

void Driver::fail(const char* call, int status) const {
  if (status == kForked) throw DriverError(kForkedText);
  throw DriverError(std::string(call) + " failed: " + describe(status), status);
}

Device& Driver::device_of(Stream stream) {
  const bool is_default = reinterpret_cast<uintptr_t>(stream) <= kPerThreadStream;
  int handle = devices_[0].handle;  // as the runtime chooses for a thread with no context yet
  if (platform_ == Platform::kHip) {
    is_default ? call(&Calls::get_device, &handle) : call(&Calls::stream_device, stream, &handle);
  } else if (is_default) {
    if (int current = 0; attempt(&Calls::context_device, &current) == 0) handle = current;
  } else {
    Context context = nullptr;
    call(&Calls::stream_context, stream, &context);
    call(&Calls::context_push, context);
    attempt(&Calls::context_device, &handle);
    attempt(&Calls::context_pop, &context);
  }
  for (Device& device : devices_) {
    if (device.handle == handle) return device;
  }
  throw DriverError("the stream belongs to no visible GPU");
}

Device::Device(Driver& owner, int index) : driver(owner), ordinal(index) {
  char text[256] = {};
  Uuid id{};
  driver.call(&Calls::device_get, &handle, ordinal);
  driver.call(&Calls::device_name, text, static_cast<int>(sizeof text - 1), handle);
  driver.call(&Calls::device_uuid, &id, handle);
  driver.call(&Calls::device_memory, &total_bytes, handle);
  name = text;
  // All of AMD's GPUs that lack a unique id have the same one. Their places on the bus differ.
  const std::string_view bytes(id.bytes, sizeof id.bytes);
  if (bytes.substr(0, 2) == "XX" || bytes.find_first_not_of('\0') == bytes.npos) {
    if (char place[64] = {}; driver.attempt(&Calls::pci_bus_id, place, 63, ordinal) == 0)
      std::copy_n(place, sizeof id.bytes, id.bytes);
  }
  for (const char byte : id.bytes) {
    for (const int shift : {4, 0}) uuid += "0123456789abcdef"[(byte >> shift) & 15];
  }
  // Where the driver cannot be asked, trying tells.
  if (int yes = 0; driver.attempt(&Calls::device_attribute, &yes, kCudaAttributeIpc, handle) == 0) {
    supports_ipc = yes != 0;
  }
  int mode = 0;
  driver.attempt(&Calls::device_attribute, &mode, kCudaAttributeComputeMode, handle);
  is_exclusive = mode == kCudaExclusiveProcess;
}

bool Device::has_context() const {
  unsigned flags = 0;
  int active = 0;
  driver.call(&Calls::context_state, handle, &flags, &active);
  return active != 0;
}

Context Device::context() {
  const std::lock_guard lock(mutex_);
  if (!context_) driver.call(&Calls::context_retain, &context_, handle);
  return context_;
}

Stream Device::own_stream() {
  const Scope scope(*this);
  const std::lock_guard lock(mutex_);
  if (!own_stream_) driver.call(&Calls::stream_create, &own_stream_, kStreamNonBlocking);
  return own_stream_;
}

bool Device::has_failed() {
  if (!used_) return false;
  try {
    const Scope scope(*this);
    const int status = driver.attempt(&Calls::stream_query, own_stream());
    return status != 0 && status != kNotReady;
  } catch (const DriverError& error) {
    return error.status != kOutOfMemory;
  }
}

Scope::Scope(Device& device) : driver(device.driver) {
  if (Driver::forked()) throw DriverError(kForkedText);  // before any lock of the parent's
  if (driver.platform() == Platform::kCuda) {
    driver.call(&Calls::context_push, device.context());
  } else {
    driver.call(&Calls::get_device, &previous_device_);
    driver.call(&Calls::set_device, device.ordinal);
  }
  driver.attempt(&Calls::capture_mode, &capture_mode_);
  device.used_ = true;
}

Scope::~Scope() {
  driver.attempt(&Calls::capture_mode, &capture_mode_);
  if (Context context = nullptr; driver.platform() == Platform::kCuda) {
    driver.attempt(&Calls::context_pop, &context);
  } else {
    driver.attempt(&Calls::set_device, previous_device_);
  }
}

bool Scope::is_capturing(Stream stream) const {
  int capture = 0;
  // The default stream gives this error while a stream that it is ordered with is capturing.
  const int status = driver.attempt(&Calls::stream_is_capturing, stream, &capture);
  if (status == kCaptureImplicit) return true;
  if (status) throw DriverError("the stream is unusable: " + driver.describe(status), status);
  return capture != 0;
}

void Scope::order(Stream stream, Stream earlier) const {
  if (stream == earlier) return;
  refuse_capture(earlier);
  Event event = nullptr;
  driver.call(&Calls::event_create, &event, kEventDisableTiming);
  const std::shared_ptr<void> owner(event,
                                    [&](Event own) { driver.attempt(&Calls::event_destroy, own); });
  driver.call(&Calls::event_record, event, earlier);
  driver.call(&Calls::stream_wait, stream, event, 0u);
}

void Scope::refuse_capture(Stream stream) const {
  if (is_capturing(stream)) {
    throw DriverError(
        "the stream is capturing a graph, whose replays would outlive this call; "
        "make it before or after the capture");
  }
}

}  // namespace bridge::gpu
