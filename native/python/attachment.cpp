// Attachment.
#include "attachment.hpp"

#include "bindings.hpp"

namespace bridge::python {

void bind_attachment(nb::module_& module) {
  nb::exception<RingFull>(module, "RingFull");
  nb::exception<NoSlots>(module, "NoSlots");
  nb::exception<Detached>(module, "Detached");
  nb::exception<OtherBuild>(module, "OtherBuild");
  Attachment::children_keep_views = true;
  module.def("slots_for", &slots_for);
  module.def("process_rank", &process_rank);
  module.def("set_tap", [](bool on) { Attachment::tap = on; });
  module.def("take_tapped", [] {
    nb::list notes;
    for (const auto& [arena, note] : Attachment::take_tapped())
      notes.append(nb::make_tuple(arena, tuple_of(note)));
    return notes;
  });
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
      .def_prop_ro("arena_fd", &Attachment::arena_fd)
      .def_prop_ro("socket_path",
                   [](const Attachment& self) { return bytes_of(self.socket_path()); })
      .def_prop_ro("token", [](const Attachment& self) { return self.seat().token; })
      .def_prop_ro("session", [](const Attachment& self) { return self.seat().session; })
      .def("require_worker", &Attachment::require_worker)
      .def_prop_ro("marks_wanted", &Attachment::marks_wanted)
      .def("claim", &Attachment::claim)
      .def("borrow", &Attachment::borrow)
      .def("add_slots", &Attachment::add_slots)
      .def("claim_on_device", &Attachment::claim_on_device)
      .def("locate",
           [](Attachment& self, const Strided& source) {
             return self.locate(source.view.lowest(), source.view.span());
           })
      .def("seal", [](Attachment& self, const Region& region,
                      const nb::tuple& sealing) { return self.seal(region, sealing_of(sealing)); })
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
      .def("report_import",
           [](Attachment& self, Ticket handle, const nb::bytes& layout, uint64_t started_ns,
              uint64_t correlation, std::string reason) {
             self.report_import(handle, view_of(layout),
                                {started_ns, correlation, std::move(reason)});
           })
      .def("close", nb::overload_cast<Ticket, uint64_t>(&Attachment::close))
      .def("leave", &Attachment::leave)
      .def(
          "prepare_fork",
          [](Attachment& self, int socket_fd, uint32_t board, uint64_t session, std::string token) {
            self.prepare_fork(Seat{UniqueFd::duplicate(socket_fd), board, session, token});
          })
      .def_prop_ro("is_severed", &Attachment::is_severed)
      .def("take_seat", [](Attachment& self, int socket_fd, uint32_t board, uint64_t session,
                           std::string token) {
        self.take_seat(Seat{UniqueFd::duplicate(socket_fd), board, session, token});
      });
}

nb::tuple tuple_of(const Note& note) {
  const NoteHead& head = note.head;
  return nb::make_tuple(static_cast<int>(head.type), note.board, head.ticket, head.started_ns,
                        head.duration_ns, head.correlation, bytes_of(note.layout),
                        bytes_of(note.reason), head.thread);
}

Sealing sealing_of(const nb::tuple& fields) {
  const auto [layout, details, ttl_s, producer, started_ns, correlation, reason, transient] =
      nb::cast<std::tuple<nb::bytes, nb::bytes, double, uint64_t, uint64_t, uint64_t, std::string,
                          bool>>(fields);
  return {view_of(layout), view_of(details), ttl_s, producer, {started_ns, correlation, reason},
          transient};
}

}  // namespace bridge::python
