// Attachment and Keeper.
#include "attachment.hpp"
#include "bindings.hpp"
#include "keeper.hpp"

namespace bridge::python {
namespace {

void bind_attachment(nb::module_& module) {
  nb::exception<RingFull>(module, "RingFull");
  nb::exception<Detached>(module, "Detached");
  module.def("slots_for", &slots_for);
  module.def("attachments", &Attachment::all);
  module.def("attach", [](int control_fd, int arena_fd, int socket_fd, uint32_t board,
                          uint64_t session, std::string token, const nb::bytes& path) {
    Seat seat{socket_fd < 0 ? UniqueFd() : UniqueFd::duplicate(socket_fd), board, session, token};
    return Attachment::create(control_fd, arena_fd, std::move(seat), std::string(view_of(path)));
  });

  nb::class_<DeviceBlock>(module, "DeviceBlock")
      .def_ro("start", &DeviceBlock::start)
      .def_ro("size", &DeviceBlock::size);

  nb::class_<Attachment>(module, "Attachment")
      .def_prop_ro("arena_id", &Attachment::arena_id)
      .def_prop_ro("socket_path",
                   [](const Attachment& self) { return bytes_of(self.socket_path()); })
      .def_prop_ro("session", [](const Attachment& self) { return self.seat().session; })
      .def_prop_ro("token", [](const Attachment& self) { return self.seat().token; })
      .def("require_worker", &Attachment::require_worker)
      .def_prop_ro("marks_wanted", &Attachment::marks_wanted)
      .def("claim", &Attachment::claim)
      .def("claim_on_device", &Attachment::claim_on_device)
      .def("locate",
           [](Attachment& self, const Strided& source) {
             return self.locate(source.view.lowest(), source.view.span());
           })
      .def("seal", [](Attachment& self, const Region& region,
                      const nb::tuple& sealing) { self.seal(region, sealing_of(sealing)); })
      .def("open",
           [](Attachment& self, Ticket handle) -> nb::object {
             auto opened = self.open(handle);
             if (!opened) return nb::none();
             return nb::make_tuple(std::move(opened->bytes), bytes_of(opened->descriptor.layout),
                                   bytes_of(opened->descriptor.details));
           })
      .def(
          "await_ready",
          [](const Attachment& self, Ticket handle, double timeout_s) -> std::optional<bool> {
            const State state = self.await_ready(handle, static_cast<uint64_t>(timeout_s * 1e9));
            return state == State::kPending ? std::nullopt : std::optional(state == State::kOpen);
          },
          WithoutGil())
      .def("finish_import",
           [](Attachment& self, Ticket handle, const nb::bytes& layout, bool take,
              uint64_t started_ns, uint64_t correlation, std::string reason) {
             return self.finish_import(handle, view_of(layout), take,
                                       {started_ns, correlation, std::move(reason)});
           })
      .def("report_copy",
           [](Attachment& self, Ticket handle, const nb::bytes& layout, uint64_t started_ns,
              uint64_t correlation, std::string reason) {
             self.report_copy(handle, view_of(layout),
                              {started_ns, correlation, std::move(reason)});
           })
      .def("close", nb::overload_cast<Ticket, uint64_t>(&Attachment::close))
      .def("leave", &Attachment::leave)
      .def(
          "prepare_fork",
          [](Attachment& self, int socket_fd, uint32_t board, uint64_t session, std::string token) {
            self.prepare_fork(Seat{UniqueFd::duplicate(socket_fd), board, session, token});
          })
      .def("prepare_fork_without_seat", [](Attachment& self) { self.prepare_fork(std::nullopt); });
}

nb::tuple drain(Keeper& keeper, bool with_notes) {
  const Drained drained = keeper.drain();
  std::vector<Ticket> changed;
  nb::list notes;
  for (const auto& [head, board, layout, reason] : drained.notes) {
    if (head.type == NoteType::kExported || head.type == NoteType::kClosed)
      changed.push_back(head.ticket);
    if (with_notes) {
      notes.append(nb::make_tuple(static_cast<int>(head.type), board, head.ticket, head.started_ns,
                                  head.duration_ns, head.correlation, bytes_of(layout),
                                  bytes_of(reason)));
    }
  }
  return nb::make_tuple(changed, drained.released, drained.left, drained.rescan, notes);
}

void bind_keeper(nb::module_& module) {
  module.attr("GENERATION_BITS") = kGenerationBits;
  module.attr("SEGMENT_BITS") = kSegmentBits;
  module.attr("SEGMENTS") = kSegments;
  module.attr("EXPORTED") = static_cast<int>(NoteType::kExported);
  module.attr("IMPORTED") = static_cast<int>(NoteType::kImported);
  module.attr("CLOSED") = static_cast<int>(NoteType::kClosed);

  nb::class_<Keeper>(module, "Keeper")
      .def(
          "__init__",
          [](Keeper* self, uint64_t arena_id, uint64_t entries, uint64_t boards,
             uint64_t arena_bytes) { new (self) Keeper({arena_id, entries, boards}, arena_bytes); })
      .def_prop_ro("control_fd", &Keeper::control_fd)
      .def_prop_ro("arena_fd", &Keeper::arena_fd)
      .def("open_board", &Keeper::open_board)
      .def("close_board", &Keeper::close_board)
      .def("board_pid", &Keeper::board_pid)
      .def("lend_slot", &Keeper::lend_slot)
      .def("free_slot", &Keeper::free_slot)
      .def("inspect",
           [](const Keeper& self, Ticket slot) -> nb::object {
             const auto sealed = self.inspect(slot);
             if (!sealed) return nb::none();
             const SlotBody& head = sealed->content.head;
             return nb::make_tuple(sealed->state == State::kClosed, head.block, head.producer,
                                   head.ttl_s, sealed->content.extensions);
           })
      .def("descriptor",
           [](const Keeper& self, Ticket slot) -> nb::object {
             const auto sealed = self.inspect(slot);
             if (!sealed) return nb::none();
             const Descriptor& descriptor = sealed->content.descriptor;
             return nb::make_tuple(bytes_of(descriptor.layout), bytes_of(descriptor.details));
           })
      .def("lent_slots", [](const Keeper& self) { return self.slots_in(State::kLent); })
      .def("open_slots", [](const Keeper& self) { return self.slots_in(State::kOpen); })
      .def("pending_slots", [](const Keeper& self) { return self.slots_in(State::kPending); })
      .def("closed_slots", [](const Keeper& self) { return self.slots_in(State::kClosed); })
      .def("lend_block", &Keeper::lend_block)
      .def("revoke_block", &Keeper::revoke_block)
      .def("hand_over", &Keeper::hand_over)
      .def("free_block", &Keeper::free_block)
      .def("unpinned", &Keeper::unpinned)
      .def("pinned_by", &Keeper::pinned_by)
      .def("is_mapped", &Keeper::is_mapped)
      .def("maps_any", &Keeper::maps_any)
      .def("want_back", &Keeper::want_back)
      .def("want_marks", &Keeper::want_marks)
      .def("drain", &drain)
      .def("doze", &Keeper::doze)
      .def("wake", &Keeper::wake);
}

}  // namespace

Sealing sealing_of(const nb::tuple& fields) {
  const auto [slots, layout, details, ttl_s, producer, started_ns, correlation, reason] =
      nb::cast<std::tuple<std::vector<Ticket>, nb::bytes, nb::bytes, double, uint64_t, uint64_t,
                          uint64_t, std::string>>(fields);
  return {slots,
          {std::string(view_of(layout)), std::string(view_of(details))},
          ttl_s,
          producer,
          {started_ns, correlation, reason}};
}

void bind_table(nb::module_& module) {
  bind_attachment(module);
  bind_keeper(module);
}

}  // namespace bridge::python
