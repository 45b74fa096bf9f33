// Post and Item. Each step that can find nothing to do first waits up to `wait_s`, without the GIL.
#include "post.hpp"

#include "bindings.hpp"

namespace bridge::python {
namespace {

template <typename Attempt, typename Await>
auto patiently(double wait_s, Attempt attempt, Await await) {
  auto result = attempt();
  if (result || wait_s <= 0) return result;
  {
    const GilReleased released;
    await(static_cast<uint64_t>(wait_s * 1e9));
  }
  check_signals();
  return attempt();
}

}  // namespace

void bind_post(nb::module_& module) {
  nb::exception<ChannelClosed>(module, "ChannelClosed");
  nb::exception<CallEnded>(module, "CallEnded");
  module.attr("CALLS_EACH") = kCallsEach;

  nb::class_<Item>(module, "Item")
      .def_ro("handle", &Item::handle)
      .def_ro("cursor", &Item::cursor)
      .def_ro("call", &Item::call)
      .def_ro("is_failure", &Item::is_failure)
      .def_ro("is_returned", &Item::is_returned)
      .def_prop_ro("is_claimed", [](const Item& self) { return self.claim != Claim::kLost; })
      .def_prop_ro("opened", [](const Item& self) {
        const auto& [bytes, descriptor, holder] = self.opened;
        return nb::make_tuple(decltype(self.opened.bytes)(bytes), bytes_of(descriptor.layout),
                              bytes_of(descriptor.details));
      });

  nb::class_<Post>(module, "Post")
      .def(nb::init<std::shared_ptr<Attachment>>())
      .def("send",
           [](Post& self, Ticket channel, Ticket handle, uint64_t call, double wait_s) {
             return patiently(
                 wait_s, [&] { return self.send(channel, handle, call); },
                 [&](uint64_t ns) { self.await_room(channel, ns); });
           })
      .def("peek",
           [](Post& self, Ticket channel, uint64_t group, double wait_s) {
             return patiently(
                 wait_s, [&] { return self.peek({channel, group}); },
                 [&](uint64_t ns) { self.await_item({channel, group}, ns); });
           })
      .def("peek_reply",
           [](Post& self, uint64_t call, Ticket request, double wait_s) {
             return patiently(
                 wait_s, [&] { return self.peek_reply(call, request); },
                 [&](uint64_t ns) { self.await_reply(call, request, ns); });
           })
      .def("claim",
           [](Post& self, Item& item, bool answers, uint64_t session,
              uint64_t correlation) -> std::optional<bool> {
             const Trace trace{item.started_ns, correlation, {}};
             const Claim claim = self.claim(item, answers, session, correlation ? &trace : nullptr);
             return claim == Claim::kLost ? std::nullopt : std::optional(claim == Claim::kOwn);
           })
      .def("keep", &Post::keep)
      .def("discard", &Post::discard)
      .def("open_call", &Post::open_call)
      .def("hang_up", &Post::hang_up)
      .def("answer",
           [](Post& self, uint64_t call, uint64_t session, Ticket handle, bool failed) {
             const CallState state = failed ? CallState::kFailed : CallState::kReplied;
             return self.answer(call, session, handle ? state : CallState::kDropped, handle);
           })
      .def("resolve", &Post::resolve);
}

}  // namespace bridge::python
