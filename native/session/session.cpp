#include "session/session.hpp"

#include <pthread.h>

#include <algorithm>
#include <numeric>
#include <random>

namespace bridge {
namespace {

constexpr size_t kRememberedNames = kNames;

std::atomic<uint64_t> last_correlation_id;

void seed_correlation_ids() {
  std::random_device random;
  last_correlation_id = (uint64_t{random()} << 32 | random()) >> 12;
}

const bool is_seeded = (seed_correlation_ids(), !pthread_atfork({}, {}, seed_correlation_ids));

uint64_t to_ns(double seconds) { return static_cast<uint64_t>(seconds * 1e9); }

// Of MessagePack maps with under 16 entries in all, whose first byte has their count.
std::string merge_maps(const std::string& first, const std::string& second) {
  if (second.size() <= 1) return first;
  std::string merged = first;
  merged[0] = static_cast<char>(first[0] + (second[0] & 15));
  return merged.append(second, 1);
}

}  // namespace

uint64_t next_correlation_id() {
  return last_correlation_id.fetch_add(1, std::memory_order_relaxed) + 1;
}

double Progress::left_s() {
  const double now_s = static_cast<double>(now_ns()) / 1e9;
  if (deadline_s != 0) return std::max(deadline_s - now_s, 0.0);
  deadline_s = now_s + limit_s;
  return limit_s;
}

// Exports

std::vector<Region> Session::allocate(std::string_view kind, const Payload::Sizes& sizes,
                                      bool staging, Progress& progress) {
  const uint64_t total = std::accumulate(sizes.begin(), sizes.end(), uint64_t{0});
  if (total > limits_.max_bytes || (staging && !limits_.may_stage)) link_.refuse(total, staging);
  run([&] { return attachment->require_worker(), true; });
  std::vector<Region> blocks;
  const auto take_all = [&](auto take) {
    for (size_t i = 0; i < sizes.size(); ++i) {
      std::optional<Region> block = take(i);
      if (!block) return blocks.clear(), false;
      blocks.push_back(std::move(*block));
    }
    return true;
  };
  Loans& loans = attachment->loans;
  // A block that the worker renewed would pass from one of its clients to another unseen.
  if (!attachment->is_worker() &&
      take_all([&](size_t i) { return loans.borrow(sizes[i], staging); }))
    return blocks;
  while (true) {  // a restart takes back the loans that are not yet claimed
    const std::vector<BlockId> lent = link_.lend_blocks(kind, sizes, staging, progress);
    for (size_t i = 0; i < sizes.size(); ++i) {
      if (auto block = loans.claim(lent.at(i), sizes[i], staging))
        blocks.push_back(std::move(*block));
    }
    if (blocks.size() == sizes.size()) return blocks;
    blocks.clear();
  }
}

Region Session::allocate_array(uint64_t size, Progress& progress) {
  // It gets pages of its own, unless it is so small that a copy is the cheaper way.
  uint64_t padded = std::max(size, limits_.may_stage ? 0 : kPageAlignedFrom);
  if (padded >= kPageAlignedFrom) padded = round_up(padded, page_size());
  Region block = std::move(
      allocate("dlpack", {padded > limits_.max_bytes ? size : padded}, false, progress)[0]);
  block.size = size;
  return block;
}

std::optional<Region> Session::share(const std::byte* data, uint64_t size, Claimed claimed) {
  claimed.may_copy = limits_.may_stage;
  run([&] { return attachment->require_worker(), true; });
  std::optional<Region> found = attachment->pins.share(data, size, claimed);
  if (found || claimed.may_copy || !Attachment::is_writable(data)) return found;
  link_.drain_events();  // the worker may have yet to see that a forked child has ended
  return attachment->pins.share(data, size, claimed);
}

bool Session::export_value(Payload& payload, const ExportOptions& options, Progress& progress) {
  const Payload::Sizes& sizes = payload.sizes();
  const uint64_t total = std::accumulate(sizes.begin(), sizes.end(), uint64_t{0});
  if (total > limits_.max_bytes) link_.refuse(total, false);
  if (!payload.makes_marks()) mark(progress.trace);
  const auto bytes = payload.in_place();
  std::optional<Region> found;
  if (bytes) {
    const auto [data, size] = *bytes;
    const bool is_sole = Attachment::is_writable(data) && payload.is_sole_writer();
    found = share(data, size, {payload.is_mutable(), is_sole});
  }
  bool is_shared = found.has_value();
  std::vector<Buffer> buffers;
  if (is_shared) {
    payload.shared_as(*found);
    buffers.emplace_back(std::move(*found));
  } else {
    is_shared = payload.shares_all_data();
    buffers = stage(payload, progress);
  }
  seal(buffers, payload.describe(is_shared), options, progress);
  return is_shared;
}

std::vector<Buffer> Session::stage(Payload& payload, Progress& progress) {
  auto blocks = allocate(payload.kind(), payload.sizes(), !payload.shares_all_data(), progress);
  payload.stage(blocks);
  std::vector<Buffer> buffers(std::move_iterator(blocks.begin()), std::move_iterator(blocks.end()));
  payload.add_shared(buffers);
  return buffers;
}

Descriptor Session::with_options(const Descriptor& descriptor, const ExportOptions& options) {
  return {merge_maps(descriptor.layout, options.entries.layout),
          merge_maps(descriptor.details, options.entries.details), options.entries.key};
}

void Session::seal(const std::vector<Buffer>& buffers, const Descriptor& descriptor,
                   const ExportOptions& options, Progress& progress,
                   const std::function<void(HandleId)>& before) {
  const bool has_entries = options.entries.size() > 2;  // which two empty maps take
  const Descriptor merged = has_entries ? with_options(descriptor, options) : Descriptor();
  const Descriptor& whole = has_entries ? merged : descriptor;
  Handles& handles = attachment->handles;
  begin_seal(options);
  run([&] {
    if (before) {
      attachment->events.require_room();
      before(handles.next_handle(slots_for(buffers.size(), whole.size())));
    }
    return progress.handle = handles.seal(buffers, whole, options.lifetime, progress.trace);
  });
  finish_seal(options, progress);
}

void Session::begin_seal(const ExportOptions& options) {
  if (!options.entries.key.empty()) link_.commit();
}

void Session::finish_seal(const ExportOptions& options, const Progress& progress) {
  if (!options.entries.key.empty()) attachment->caches.insert(progress.handle), report_events();
}

// Imports

std::optional<Opened> Session::open(HandleId handle) {
  return run([&] { return attachment->handles.open(handle); });
}

Status Session::await_ready(HandleId handle, double wait_s) {
  const Handles& handles = attachment->handles;
  const Status status = handles.await_ready(handle, 0);
  if (status != Status::kPending || wait_s <= 0) return status;
  run([&] { return attachment->require_worker(), true; });
  link_.sleep([&] { handles.await_ready(handle, to_ns(wait_s)); });
  return handles.await_ready(handle, 0);
}

void Session::report_import(HandleId handle, std::string_view layout, const Trace& trace) {
  attachment->handles.report_import(handle, layout, trace);
  report_events();
}

HandleId Session::resolve(std::string_view name) {
  const std::string key(name);
  uint64_t place = 0;
  if (const Lock lock(Attachment::mutex()); places_.count(key)) place = places_.at(key);
  while (true) {
    if (const HandleId handle =
            place ? run([&] { return attachment->channels.resolve(place); }) : 0)
      return handle;
    if (!(place = link_.find_name(name))) return 0;
    const Lock lock(Attachment::mutex());
    if (places_.size() >= kRememberedNames) places_.clear();
    places_[key] = place;
  }
}

bool Session::finish_import(HandleId handle, std::string_view layout, bool take,
                            const Trace& trace) {
  Handles& handles = attachment->handles;
  const bool is_removal = take && handles.is_persisted(handle);
  if (!run([&] { return handles.finish_import(handle, layout, take && !is_removal, trace); }))
    return false;
  return !is_removal || link_.close_persisted(handle, true);
}

void Session::close(HandleId handle) {
  if (attachment->handles.is_persisted(handle)) {
    link_.close_persisted(handle, false);
  } else {
    run([&] { return attachment->handles.close(handle, Ending::kClosed); });
  }
}

// Channels

template <typename Attempt, typename Await>
auto Session::with_wait(double wait_s, Attempt attempt, Await await) {
  auto result = run(attempt);
  if (result || wait_s <= 0) return result;
  link_.sleep([&] { await(to_ns(wait_s)); });
  return run(attempt);
}

bool Session::send(ChannelId channel, bool as_request, Progress& progress, double wait_s) {
  ChannelOps& channels = attachment->channels;
  if (as_request && !progress.call) run([&] { return progress.call = channels.open_call(); });
  return with_wait(
      wait_s, [&] { return channels.send(channel, progress.handle, progress.call); },
      [&](uint64_t ns) { channels.await_room(channel, ns); });
}

void Session::withdraw(Progress& progress) {
  attachment->channels.discard(progress.handle);
  if (progress.call) attachment->channels.hang_up(progress.call, progress.handle);
  report_events();
}

std::optional<Item> Session::peek(Port port, double wait_s) {
  ChannelOps& channels = attachment->channels;
  try {
    return with_wait(
        wait_s, [&] { return channels.peek(port); },
        [&](uint64_t ns) { channels.await_item(port, ns); });
  } catch (const std::exception&) {
    channels.wake_another(port);
    throw;
  }
}

std::optional<Item> Session::peek_reply(const Progress& request, double wait_s) {
  ChannelOps& channels = attachment->channels;
  return with_wait(
      wait_s, [&] { return channels.peek_reply(request.call, request.handle); },
      [&](uint64_t ns) { channels.await_reply(request.call, request.handle, ns); });
}

bool Session::claim(Item& item, bool answers, uint64_t session) {
  return run([&] { return attachment->channels.claim(item, answers, session, nullptr); }) !=
         Claim::kLost;
}

HandleId Session::keep(Item& item) {
  if (item.receipt) return item.receipt;
  return run([&] {
    const Trace trace{now_ns(), next_correlation_id(), {}};
    item.receipt =
        attachment->handles.seal(item.opened.buffers, item.opened.descriptor, {-1, 0, true}, trace);
    attachment->channels.keep(item.receipt, item);
    return item.receipt;
  });
}

bool Session::acknowledge(ChannelId channel, ClaimId claim, uint64_t session) {
  return run([&] { return attachment->channels.acknowledge(channel, claim, session); });
}

void Session::answer(uint64_t call, HandleId handle, bool is_failure, uint64_t session) {
  const CallState state = !handle      ? CallState::kDropped
                          : is_failure ? CallState::kFailed
                                       : CallState::kReplied;
  run([&] { return attachment->channels.answer(call, session, state, handle); });
}

}  // namespace bridge
