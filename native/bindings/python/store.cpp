// The worker's side of the table: SharedMemory, TableAdmin, Allocator, HandleIndex, Preallocator,
// ChannelAdmin and NameAdmin.
#include <algorithm>

#include "bindings.hpp"
#include "store/channel_admin.hpp"
#include "store/name_admin.hpp"
#include "store/preallocator.hpp"

namespace bridge::python {
namespace {

// Whether anything had happened, the areas whose clients have left, and the events to publish.
std::tuple<bool, std::vector<uint32_t>, std::optional<EventBatch>> drain(HandleIndex& handle_index,
                                                                         double now,
                                                                         bool with_events) {
  Drained drained = handle_index.drain(now, with_events);
  std::vector<ClientEvent>& events = drained.events;
  const bool is_active = !events.empty() || !drained.released.empty();
  if (!with_events) {  // there are then no `channels`, whose positions this would change
    const auto is_plain = [](const ClientEvent& event) { return !is_fallback(event.head); };
    events.erase(std::remove_if(events.begin(), events.end(), is_plain), events.end());
  }
  if (events.empty()) return {is_active, drained.left, std::nullopt};
  return {is_active, drained.left, EventBatch{std::move(events), std::move(drained.channels)}};
}

// The size, whether it is on a GPU, and the other fields of a `PinnedBlock`.
using PinnedFields =
    std::tuple<uint64_t, bool, std::vector<uint32_t>, uint64_t, HandleId, nb::bytes, uint16_t>;

// The largest of them, how many there are, and the bytes of those on the host.
std::tuple<std::vector<PinnedFields>, size_t, uint64_t> pinned_blocks(const HandleIndex& index,
                                                                      size_t limit) {
  const std::vector<PinnedBlock> blocks = index.pinned_blocks();
  std::vector<PinnedFields> largest;
  uint64_t on_host = 0;
  for (const PinnedBlock& block : blocks) {
    const auto [offset, size] = block.extent;
    if (!segment_of(offset)) on_host += size;
    if (largest.size() == limit) continue;
    largest.emplace_back(size, segment_of(offset) != 0, block.areas, block.since_ns,
                         block.last_handle, bytes_of(block.layout), block.channel);
  }
  return {std::move(largest), blocks.size(), on_host};
}

void bind_table_admin(nb::module_& module) {
  nb::class_<SharedMemory>(module, "SharedMemory")
      .def("__init__",
           [](SharedMemory* self, uint64_t arena_id, uint64_t entries, uint64_t areas,
              uint64_t arena_bytes) {
             new (self) SharedMemory({arena_id, entries, areas}, arena_bytes);
           })
      .def_prop_ro("arena_id",
                   [](const SharedMemory& self) { return self.table.geometry().arena_id; })
      .def_prop_ro("entries",
                   [](const SharedMemory& self) { return self.table.geometry().entries; })
      .def("make_resident",
           [](const SharedMemory& self, uint64_t size) {
             const Mapping start(self.arena_fd.get(), 0, size, Access::kWrite);
             return populate(start.data(), size);
           })
      .def_prop_ro("fds", [](const SharedMemory& self) {
        return std::pair(self.table_fd.get(), self.arena_fd.get());
      });

  nb::class_<TableAdmin>(module, "TableAdmin")
      .def(nb::init<const SharedMemory&>(), nb::keep_alive<1, 2>())
      .def("was_sealed", &TableAdmin::was_sealed)
      .def("was_closed_by_worker", &TableAdmin::was_closed_by_worker)
      .def_prop_ro("arena_fd", &TableAdmin::arena_fd)
      .def("channel_of", &TableAdmin::channel_of)
      .def("area_pid", &TableAdmin::area_pid)
      .def("area_process", &TableAdmin::area_process)
      .def("is_present", &TableAdmin::is_present)
      .def("area_rank", &TableAdmin::area_rank)
      .def("descriptor",
           [](const TableAdmin& self,
              SlotId slot) -> std::optional<std::pair<nb::bytes, nb::bytes>> {
             const auto sealed = self.inspect(slot, true);
             if (!sealed) return std::nullopt;
             const Descriptor& descriptor = sealed->content.descriptor;
             return std::pair(bytes_of(descriptor.layout), bytes_of(descriptor.details));
           })
      .def("cache_counts",
           [](const TableAdmin& self, uint32_t cache) {
             const CacheCounts& counts = self.table().cache(cache);
             return std::tuple(counts.hits.load(), counts.misses.load(), counts.evictions.load());
           })
      .def("allow_versions",
           [](const TableAdmin& self, uint32_t cache) {
             self.table().cache(cache).has_versions.store(1);
           })
      .def("cache_of",
           [](const TableAdmin& self, HandleId entry) {
             return cache_of(self.table().slot(entry).place.load());
           })
      .def("touch", [](const TableAdmin& self, HandleId handle) { self.table().touch(handle); })
      .def("last_use",
           [](const TableAdmin& self, HandleId handle) { return self.table().last_use(handle); })
      .def("keys",
           [](const TableAdmin& self, const std::vector<Id>& handles) {
             std::vector<nb::bytes> keys;
             for (const HandleId handle : handles) {
               const auto sealed = self.inspect(handle, true);
               if (sealed && CacheIndex(self.table()).has(handle, self.table().slot(handle).place))
                 keys.push_back(bytes_of(sealed->content.descriptor.key));
             }
             return keys;
           })
      .def("hand_over", &TableAdmin::hand_over)
      .def("is_mapped", &TableAdmin::is_mapped)
      .def("maps_any", &TableAdmin::maps_any)
      .def("want_back", &TableAdmin::want_back)
      .def("release_arena_pages", &TableAdmin::release_arena_pages, WithoutGil())
      .def("stop_clients", &TableAdmin::stop_clients)
      .def("want_marks", &TableAdmin::want_marks)
      .def("want_room", &TableAdmin::want_room)
      .def("discard_events", [](TableAdmin& self) { self.drain(false); })
      .def("prepare_to_sleep", &TableAdmin::prepare_to_sleep)
      .def("wake", &TableAdmin::wake);
}

void bind_allocator(nb::module_& module) {
  nb::class_<Allocator>(module, "Allocator")
      .def(nb::init<uint64_t, uint64_t>(), "capacity"_a, "range"_a = 0)
      .def_ro("range_bytes", &Allocator::range_bytes)
      .def("trim_later", &Allocator::trim_later)
      .def_prop_ro("end_of_use", &Allocator::end_of_use)
      .def_ro("capacity_bytes", &Allocator::capacity_bytes)
      .def_ro("size_bytes", &Allocator::size_bytes)
      .def_prop_ro("used_bytes", &Allocator::used_bytes)
      .def_prop_ro("warm_bytes", &Allocator::warm_bytes)
      .def_prop_ro("largest_free", &Allocator::largest_free)
      .def("holds", &Allocator::holds)
      .def("find", &Allocator::find)
      .def("cold_bytes", &Allocator::cold_bytes)
      .def("take", &Allocator::take)
      .def("free", &Allocator::free)
      .def("forget_warmth", &Allocator::forget_warmth)
      .def("reserve", &Allocator::reserve)
      .def("trim", &Allocator::trim)
      .def("fits_beside", &Allocator::fits_beside);
}

void bind_handle_index(nb::module_& module) {
  nb::class_<IndexPool>(module, "IndexPool")
      .def(nb::init<uint64_t, std::string>())
      .def("require", &IndexPool::require)
      .def("take", &IndexPool::take)
      .def("give", &IndexPool::give);

  nb::class_<CacheUsage>(module, "CacheUsage")
      .def("set_limit", &CacheUsage::set_limit)
      .def_prop_ro("entries", &CacheUsage::entries)
      .def_prop_ro("used_bytes", &CacheUsage::used_bytes)
      .def("totals",
           [](const CacheUsage& self, uint32_t cache) {
             const auto [entries, used_bytes, versions] = self.totals(cache);
             return std::tuple(entries - versions, versions, used_bytes);
           })
      .def_prop_ro("is_over_limit", &CacheUsage::is_over_limit)
      .def_prop_ro("oldest_use", &CacheUsage::oldest_use)
      .def("pop_over_limit", &CacheUsage::pop_over_limit)
      .def("pop_for_room", &CacheUsage::pop_for_room)
      .def("pop_unused", &CacheUsage::pop_unused);

  nb::class_<HandleIndex>(module, "HandleIndex")
      .def(nb::init<TableAdmin&, Allocator&, double>(), nb::keep_alive<1, 2>(),
           nb::keep_alive<1, 3>())
      .def("__len__", &HandleIndex::handles)
      .def("recover", &HandleIndex::recover)
      .def("is_lost", &HandleIndex::is_lost)
      .def("open_area", &HandleIndex::open_area)
      .def("close_area", &HandleIndex::close_area)
      .def("add_producer", &HandleIndex::add_producer)
      .def("disconnect_producer", &HandleIndex::disconnect_producer)
      .def("leaves_orphans", &HandleIndex::leaves_orphans)
      .def("remove_producer", &HandleIndex::remove_producer)
      .def("lend_slots", &HandleIndex::lend_slots)
      .def("revoke_slot", &HandleIndex::revoke_slot)
      .def("lend_block", &HandleIndex::lend_block)
      .def("revoke_block", &HandleIndex::revoke_block)
      .def("reconcile", &HandleIndex::reconcile)
      .def("rescan", &HandleIndex::rescan)
      .def_prop_ro("caches", [](HandleIndex& self) -> CacheUsage& { return self.caches; })
      .def("evict_silently", &HandleIndex::evict_silently)
      .def("cached", &HandleIndex::cached)
      .def("largest_cached", &HandleIndex::largest_cached)
      .def("cached_on_gpus", &HandleIndex::cached_on_gpus)
      .def("set_cache_ttl", &HandleIndex::set_cache_ttl)
      .def("touch_held", &HandleIndex::touch_held)
      .def("trim", &HandleIndex::trim)
      .def("set_aside", &HandleIndex::set_aside)
      .def("take_set_aside", &HandleIndex::take_set_aside)
      .def("drain", &drain)
      .def_prop_ro("has_work", &HandleIndex::has_work)
      .def("scan", &HandleIndex::scan)
      .def("reclaim", &HandleIndex::reclaim)
      .def("pop_due", &HandleIndex::pop_due)
      .def_prop_ro("next_due", &HandleIndex::next_due)
      .def("due", &HandleIndex::due)
      .def_prop_ro("slots_left", &HandleIndex::slots_left)
      .def_prop_ro("blocks_left", &HandleIndex::blocks_left)
      .def("require_blocks", &HandleIndex::require_blocks)
      .def("producer_of", &HandleIndex::producer_of)
      .def("handles_after", &HandleIndex::handles_after)
      .def("transient", [](const HandleIndex& self) { return self.transient(); })
      .def("pending_from", &HandleIndex::pending_from)
      .def("pinned_by", &HandleIndex::pinned_by)
      .def("all_pinned_by", &HandleIndex::all_pinned_by)
      .def("pinned_blocks", &pinned_blocks)
      .def("largest_handles", &HandleIndex::largest_handles)
      .def("handles_by_producer", &HandleIndex::handles_by_producer)
      .def("bytes_by_producer", &HandleIndex::bytes_by_producer)
      .def("recount", &HandleIndex::recount);

  nb::class_<Preallocator>(module, "Preallocator")
      .def(nb::init<TableAdmin&, HandleIndex&, Allocator&>(), nb::keep_alive<1, 3>())
      .def("supply_slots", &Preallocator::supply_slots)
      .def("supply_blocks", &Preallocator::supply_blocks)
      .def("cancel", &Preallocator::cancel)
      .def("slots_taken", &Preallocator::slots_taken)
      .def("blocks_taken", &Preallocator::blocks_taken)
      .def("refill", &Preallocator::refill)
      .def("recall", nb::overload_cast<double>(&Preallocator::recall))
      .def("idle_bytes", &Preallocator::idle_bytes);
}

void bind_channel_admin(nb::module_& module) {
  nb::class_<HeldItem>(module, "HeldItem")
      .def_ro("channel", &HeldItem::channel)
      .def_ro("group", &HeldItem::group)
      .def_ro("claim", &HeldItem::claim)
      .def_ro("handle", &HeldItem::handle)
      .def_ro("session", &HeldItem::session)
      .def_ro("request", &HeldItem::request)
      .def_ro("failures", &HeldItem::failures)
      .def("is_of", [](const HeldItem& self, uint64_t session) {
        return self.session == (session & 0xffffff);
      });

  nb::class_<ChannelAdmin>(module, "ChannelAdmin")
      .def(nb::init<TableAdmin&, HandleIndex&>(), nb::keep_alive<1, 3>())
      .def("recover", &ChannelAdmin::recover)
      .def("was_sent", &ChannelAdmin::was_sent)
      .def("was_claimed", &ChannelAdmin::was_claimed)
      .def("has_claimed", &ChannelAdmin::has_claimed)
      .def("create", &ChannelAdmin::create)
      .def("finish", &ChannelAdmin::finish)
      .def("is_finished", &ChannelAdmin::is_finished)
      .def("remove", &ChannelAdmin::remove)
      .def("wake_all", &ChannelAdmin::wake_all)
      .def("add_group", &ChannelAdmin::add_group)
      .def("set_limit", &ChannelAdmin::set_limit)
      .def("remove_group", &ChannelAdmin::remove_group)
      .def("reopen", &ChannelAdmin::reopen)
      .def("has_seen_end", &ChannelAdmin::has_seen_end)
      .def("returned", &ChannelAdmin::returned)
      .def("in_ring", &ChannelAdmin::in_ring)
      .def("queued", &ChannelAdmin::queued)
      .def("is_request", &ChannelAdmin::is_request)
      .def("group_of", &ChannelAdmin::group_of)
      .def("make_receipt", &ChannelAdmin::make_receipt)
      .def("count_dropped", &ChannelAdmin::count_dropped)
      .def("add_dropped", &ChannelAdmin::add_dropped)
      .def("held", &ChannelAdmin::held)
      .def("decide_claims", &ChannelAdmin::decide_claims)
      .def("worker_holds", &ChannelAdmin::worker_holds)
      .def("return_claim", &ChannelAdmin::return_claim)
      .def("duplicate",
           [](ChannelAdmin& self, HandleId item, const nb::bytes& layout, double now) {
             return self.duplicate(item, std::string(view_of(layout)), now);
           })
      .def("listen", &ChannelAdmin::listen)
      .def("listen_for_reply", &ChannelAdmin::listen_for_reply)
      .def("after_death", &ChannelAdmin::after_death)
      .def("begin_sweep", &ChannelAdmin::begin_sweep)
      .def_prop_ro("is_sweeping", &ChannelAdmin::is_sweeping)
      .def("unreachable", &ChannelAdmin::unreachable)
      .def("give_back", &ChannelAdmin::give_back)
      .def("is_returned", &ChannelAdmin::is_returned)
      .def("is_placed", &ChannelAdmin::is_placed)
      .def("is_open_call", &ChannelAdmin::is_open_call)
      .def("is_unplaced", &ChannelAdmin::is_unplaced);
}

void bind_name_admin(nb::module_& module) {
  nb::class_<NameAdmin>(module, "NameAdmin")
      .def(nb::init<const TableAdmin&, const HandleIndex&>(), nb::keep_alive<1, 3>())
      .def("recover", &NameAdmin::recover)
      .def("add", &NameAdmin::add)
      .def("remove", &NameAdmin::remove)
      .def("set", &NameAdmin::set)
      .def("forget_file", &NameAdmin::forget_file)
      .def("announce", &NameAdmin::announce)
      .def("handle_at", &NameAdmin::handle_at)
      .def("file_at", &NameAdmin::file_at);
}

}  // namespace

void bind_store(nb::module_& module) {
  module.def("die_with_parent", &die_with_parent);
  module.attr("SEGMENT_BITS") = kSegmentBits;
  module.attr("CHUNK_BYTES") = 1 << kChunkBits;
  module.attr("SEGMENTS") = kSegments;
  module.attr("CACHES") = kCaches;
  module.def("versioned", &versioned);
  module.attr("LAYOUT") = layout_hash();
  module.attr("NAMES") = kNames;
  module.def("channel_number", [](ChannelId id) { return channel_number(index_of(id)); });
  module.def("block_bytes", &block_bytes);
  module.attr("FREE_LISTS") = ClientArea::kFreeLists;
  module.def("size_class", [](uint64_t size) { return size_class(block_bytes(size)); });
  bind_table_admin(module);
  bind_allocator(module);
  bind_handle_index(module);
  bind_channel_admin(module);
  bind_name_admin(module);
}

}  // namespace bridge::python
