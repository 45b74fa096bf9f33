// The worker's side of the table: Segments, Keeper, Allocator, Ledger, Stock and Queues.
#include <nanobind/stl/map.h>

#include "bindings.hpp"
#include "queues.hpp"
#include "stock.hpp"

namespace bridge::python {
namespace {

nb::tuple drain(Ledger& ledger, double now, bool with_notes) {
  const Drained drained = ledger.drain(now, with_notes);
  nb::list notes;
  for (const Note& note : drained.notes) {
    if (with_notes || is_fallback(note.head)) notes.append(tuple_of(note));
  }
  return nb::make_tuple(!drained.notes.empty() || !drained.released.empty(), drained.left, notes);
}

void bind_keeper(nb::module_& module) {
  nb::class_<Segments>(module, "Segments")
      .def("__init__",
           [](Segments* self, uint64_t arena_id, uint64_t entries, uint64_t boards,
              uint64_t arena_bytes) {
             new (self) Segments({arena_id, entries, boards}, arena_bytes);
           })
      .def_prop_ro("arena_id",
                   [](const Segments& self) { return self.control.geometry().arena_id; })
      .def_prop_ro("fds", [](const Segments& self) {
        return std::pair(self.control_fd.get(), self.arena_fd.get());
      });

  nb::class_<Keeper>(module, "Keeper")
      .def(nb::init<const Segments&>(), nb::keep_alive<1, 2>())
      .def("was_sealed", &Keeper::was_sealed)
      .def("was_closed_by_worker", &Keeper::was_closed_by_worker)
      .def_prop_ro("arena_fd", &Keeper::arena_fd)
      .def("board_pid", &Keeper::board_pid)
      .def("board_rank", &Keeper::board_rank)
      .def("descriptor",
           [](const Keeper& self, Ticket slot) -> nb::object {
             const auto sealed = self.inspect(slot, true);
             if (!sealed) return nb::none();
             const Descriptor& descriptor = sealed->content.descriptor;
             return nb::make_tuple(bytes_of(descriptor.layout), bytes_of(descriptor.details));
           })
      .def("hand_over", &Keeper::hand_over)
      .def("is_mapped", &Keeper::is_mapped)
      .def("maps_any", &Keeper::maps_any)
      .def("want_back", &Keeper::want_back)
      .def("want_marks", &Keeper::want_marks)
      .def("want_room", &Keeper::want_room)
      .def("discard_notes", [](Keeper& self) { self.drain(false); })
      .def("doze", &Keeper::doze)
      .def("wake", &Keeper::wake);
}

void bind_allocator(nb::module_& module) {
  nb::class_<Allocator>(module, "Allocator")
      .def(nb::init<uint64_t>())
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
      .def("trim", &Allocator::trim)
      .def("fits_beside", &Allocator::fits_beside);
}

void bind_ledger(nb::module_& module) {
  nb::class_<IndexPool>(module, "IndexPool")
      .def(nb::init<uint64_t, std::string>())
      .def("require", &IndexPool::require)
      .def("take", &IndexPool::take)
      .def("give", &IndexPool::give);

  nb::class_<Ledger>(module, "Ledger")
      .def(nb::init<Keeper&, Allocator&, double>(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def("__len__", &Ledger::handles)
      .def("recover", &Ledger::recover)
      .def("is_lost", &Ledger::is_lost)
      .def("open_board", &Ledger::open_board)
      .def("close_board", &Ledger::close_board)
      .def("add_producer", &Ledger::add_producer)
      .def("remove_producer", &Ledger::remove_producer)
      .def("lend_slots", &Ledger::lend_slots)
      .def("revoke_slot", &Ledger::revoke_slot)
      .def("lend_block", &Ledger::lend_block)
      .def("revoke_block", &Ledger::revoke_block)
      .def("reconcile", &Ledger::reconcile)
      .def("rescan", &Ledger::rescan)
      .def("set_aside", &Ledger::set_aside)
      .def("take_set_aside", &Ledger::take_set_aside)
      .def("drain", &drain)
      .def_prop_ro("unsettled", &Ledger::unsettled)
      .def("scan", &Ledger::scan)
      .def("reclaim", &Ledger::reclaim)
      .def("pop_due", &Ledger::pop_due)
      .def_prop_ro("next_due", &Ledger::next_due)
      .def("due", &Ledger::due)
      .def_prop_ro("slots_left", &Ledger::slots_left)
      .def_prop_ro("blocks_left", &Ledger::blocks_left)
      .def("producer_of", &Ledger::producer_of)
      .def("handles_after", &Ledger::handles_after)
      .def("pending_from", &Ledger::pending_from)
      .def("pinned_by", &Ledger::pinned_by)
      .def("handles_by_producer", &Ledger::handles_by_producer)
      .def("bytes_by_producer", &Ledger::bytes_by_producer)
      .def("recount", &Ledger::recount);

  nb::class_<Stock>(module, "Stock")
      .def(nb::init<Keeper&, Ledger&, Allocator&>(), nb::keep_alive<1, 3>())
      .def("supply_slots", &Stock::supply_slots)
      .def("supply_blocks", &Stock::supply_blocks)
      .def("cancel", &Stock::cancel)
      .def("slots_taken", &Stock::slots_taken)
      .def("blocks_taken", &Stock::blocks_taken)
      .def("refill", &Stock::refill)
      .def("recall", nb::overload_cast<double>(&Stock::recall))
      .def("idle_bytes", &Stock::idle_bytes);
}

void bind_queues(nb::module_& module) {
  nb::class_<Queues>(module, "Queues")
      .def(nb::init<Keeper&, Ledger&>(), nb::keep_alive<1, 3>())
      .def("recover", &Queues::recover)
      .def("names", &Queues::names)
      .def("was_sent", &Queues::was_sent)
      .def("was_claimed", &Queues::was_claimed)
      .def("has_claimed", &Queues::has_claimed)
      .def("create", &Queues::create)
      .def("finish", &Queues::finish)
      .def("is_finished", &Queues::is_finished)
      .def("remove", &Queues::remove)
      .def("wake_all", &Queues::wake_all)
      .def("add_group", &Queues::add_group)
      .def("set_limit", &Queues::set_limit)
      .def("remove_group", &Queues::remove_group)
      .def("backlog", &Queues::backlog)
      .def("listen", &Queues::listen)
      .def("listen_for_reply", &Queues::listen_for_reply)
      .def("after_death", &Queues::after_death)
      .def("begin_sweep", &Queues::begin_sweep)
      .def_prop_ro("is_sweeping", &Queues::is_sweeping)
      .def("strays", &Queues::strays)
      .def("give_back", &Queues::give_back)
      .def("trim_returns", &Queues::trim_returns)
      .def("add_name", &Queues::add_name)
      .def("remove_name", &Queues::remove_name)
      .def("set_name", &Queues::set_name)
      .def("named", &Queues::named)
      .def("is_placed", &Queues::is_placed)
      .def("is_open_call", &Queues::is_open_call)
      .def("is_unplaced", &Queues::is_unplaced);
}

}  // namespace

void bind_worker(nb::module_& module) {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const TableFull& error) {
      PyErr_SetString(nb::module_::import_("bridge.errors").attr("CapacityExceeded").ptr(),
                      error.what());
    }
  });
  module.def("die_with_parent", &die_with_parent);
  module.attr("SEGMENT_BITS") = kSegmentBits;
  module.attr("SEGMENTS") = kSegments;
  module.attr("BLOCK_SHELVES") = Board::kBlockShelves;
  module.attr("EXPORTED") = static_cast<int>(NoteType::kExported);
  module.attr("IMPORTED") = static_cast<int>(NoteType::kImported);
  module.attr("CLOSED") = static_cast<int>(NoteType::kClosed);
  module.def("size_class", [](uint64_t size) { return size_class(block_bytes(size)); });
  bind_keeper(module);
  bind_allocator(module);
  bind_ledger(module);
  bind_queues(module);
}

}  // namespace bridge::python
