// Clients' events, for telemetry: one by one, or counted in bulk.
#include "session/events.hpp"

#include <algorithm>
#include <set>

#include "bindings.hpp"

namespace bridge::python {
namespace {

// The most that a time in its bucket can be. It is within an eighth of each.
uint64_t latency_bound(uint64_t ns) {
  const int bits = 64 - __builtin_clzll(ns | 1);
  return ns | ((uint64_t{1} << std::max(bits - 4, 0)) - 1);
}

bool is_transfer(const ClientEvent& event) { return event.head.type < EventType::kClosed; }

// The area, type, layout, reason and count of each group of like transfers.
using Group = std::tuple<uint32_t, int, nb::bytes, nb::bytes, uint64_t>;

std::vector<Group> transfers(const EventBatch& batch) {
  std::map<std::tuple<uint32_t, EventType, std::string_view, std::string_view>, uint64_t> counts;
  for (const ClientEvent& event : batch.events) {
    if (is_transfer(event)) ++counts[{event.area, event.head.type, event.layout, event.reason}];
  }
  std::vector<Group> groups;
  for (const auto& [key, count] : counts) {
    const auto [area, type, layout, reason] = key;
    groups.emplace_back(area, static_cast<int>(type), bytes_of(layout), bytes_of(reason), count);
  }
  return groups;
}

}  // namespace

EventFields fields_of(const ClientEvent& event) {
  const EventHead& head = event.head;
  return {static_cast<int>(head.type),
          event.area,
          head.id,
          head.started_ns,
          head.duration_ns,
          head.correlation,
          bytes_of(event.layout),
          bytes_of(event.reason),
          head.thread,
          bool{head.is_marked}};
}

void bind_events(nb::module_& module) {
  module.attr("EXPORTED") = static_cast<int>(EventType::kExported);
  module.attr("IMPORTED") = static_cast<int>(EventType::kImported);
  module.attr("DROPPED") = static_cast<int>(EventType::kDropped);
  module.def("group_key", &group_key);
  module.attr("CLOSED") = static_cast<int>(EventType::kClosed);
  module.def("latency_bound", &latency_bound);
  module.def("keep_event_copies", [](bool on) { EventWriter::keeps_copies = on; });
  module.def("take_event_copies", [] {
    std::vector<std::pair<uint64_t, EventFields>> events;
    for (const auto& [arena, event] : EventWriter::take_copies())
      events.emplace_back(arena, fields_of(event));
    return events;
  });

  nb::class_<EventBatch>(module, "EventBatch")
      .def("__len__", [](const EventBatch& self) { return self.events.size(); })
      .def("fields", [](const EventBatch& self,
                        size_t position) { return fields_of(self.events.at(position)); })
      .def("count_marked",
           [](const EventBatch& self) {
             return std::count_if(self.events.begin(), self.events.end(),
                                  [](const ClientEvent& event) { return event.head.is_marked; });
           })
      .def("count_fallbacks",
           [](const EventBatch& self) {
             return std::count_if(self.events.begin(), self.events.end(),
                                  [](const ClientEvent& event) { return is_fallback(event.head); });
           })
      .def("areas",
           [](const EventBatch& self) {
             std::set<uint32_t> areas;
             for (const ClientEvent& event : self.events) areas.insert(event.area);
             return std::vector(areas.begin(), areas.end());
           })
      .def("channels", [](const EventBatch& self) { return self.channels; })
      .def("transfers", &transfers)
      .def("latencies", [](const EventBatch& self) {
        std::map<uint64_t, uint64_t> counts;
        for (const ClientEvent& event : self.events) {
          if (is_transfer(event)) ++counts[latency_bound(event.head.duration_ns)];
        }
        return counts;
      });
}

}  // namespace bridge::python
