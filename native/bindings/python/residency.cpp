// Residency, and its reports.
#include "store/residency.hpp"

#include "bindings.hpp"

namespace bridge::python {

void bind_residency(nb::module_& module) {
  nb::class_<DiskCopy>(module, "DiskCopy")
      .def(nb::init<uint64_t, uint64_t, uint64_t>(), "file"_a = 0, "position"_a = 0,
           "checksum"_a = 0)
      .def_ro("file", &DiskCopy::file)
      .def_ro("position", &DiskCopy::position)
      .def_ro("checksum", &DiskCopy::checksum);
  nb::class_<BlockReport>(module, "BlockReport")
      .def_ro("id", &BlockReport::id)
      .def_ro("extent", &BlockReport::extent)
      .def_ro("copy", &BlockReport::copy)
      .def_ro("is_spilled", &BlockReport::is_spilled)
      .def_ro("is_clean", &BlockReport::is_clean)
      .def_prop_ro("size", [](const BlockReport& self) { return self.extent.second; });
  nb::class_<Residency>(module, "Residency")
      .def(nb::init<HandleIndex&>(), nb::keep_alive<1, 2>())
      .def("choose", &Residency::choose)
      .def("choose_copied", &Residency::choose_copied)
      .def("is_leaving", &Residency::is_leaving)
      .def("stay", &Residency::stay)
      .def("leave", &Residency::leave)
      .def("blocks_of", &Residency::blocks_of)
      .def("buffers_of", &Residency::buffers_of)
      .def("bring_back", &Residency::bring_back)
      .def("hold_for_import", &Residency::hold_for_import)
      .def("set_copy", &Residency::set_copy)
      .def("drop_copies_of_resident", &Residency::drop_copies_of_resident)
      .def("copies", &Residency::copies)
      .def("take_dropped_copies", &Residency::take_dropped_copies)
      .def("add_spilled",
           [](Residency& self, const std::vector<std::pair<uint64_t, DiskCopy>>& buffers,
              const nb::bytes& layout, const nb::bytes& details, double now) {
             return self.add_spilled(
                 buffers, {std::string(view_of(layout)), std::string(view_of(details))}, now);
           })
      .def_prop_ro("spilled_bytes", &Residency::spilled_bytes);
}

}  // namespace bridge::python
