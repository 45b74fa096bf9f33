#include "readers.hpp"

#include <system_error>

#include "tree_decoder.hpp"

namespace bridge::python {

nb::object Reader::array_over(nb::handle region) const {
  if (nb::cast<const Region&>(region).size < size_bytes)
    throw std::invalid_argument("the tensor passes its buffer's end");
  return numpy::make_array(dtype, shape, region);
}

nb::object Reader::adopted(const Region& region, nb::handle make) const {
  if (!dtype || !size_bytes || !region.pin) return {};
  nb::object array;
  try {
    array = array_over(nb::cast(region.writable ? region : copy_on_write(region)));
  } catch (const std::system_error&) {
    return {};
  }
  return PyArray_ISALIGNED(numpy::as_array(array)) ? call(make, array) : nb::object();
}

nb::object Reader::read(Session& session, HandleId handle, const Opened& opened,
                        Trace& trace) const {
  if (is_direct) session.mark(trace);
  if (!function) {
    const auto region = nb::cast(std::get<Region>(opened.buffers[0]), nb::rv_policy::copy);
    if (!wrap) return array_over(region);
    return call(wrap, id_text(session.attachment->arena_id(), handle),
                bytes_of(opened.descriptor.details), region);
  }
  if (adopt) {
    if (nb::object value = adopted(std::get<Region>(opened.buffers[0]), adopt)) return value;
  }
  if (tree) {
    std::vector<Region> buffers;
    for (const Buffer& buffer : opened.buffers) buffers.push_back(std::get<Region>(buffer));
    nb::object value;
    if (TreeDecoder::has_small_index(buffers))
      value = nb::inst_ptr<TreeDecoder>(tree)->decode(buffers, {});
    if (value) {
      check_signals();  // the caller can still keep the item
      return value;
    }
  }
  PythonProgress own(trace);
  own.trace.is_marked = false;  // a copy that it reports makes its own marks
  const nb::object progress = nb::cast(std::move(own));
  nb::object value = call(function, id_text(session.attachment->arena_id(), handle),
                          nb::cast(opened.buffers, nb::rv_policy::copy),
                          bytes_of(opened.descriptor.details), progress);
  trace.reason = nb::inst_ptr<PythonProgress>(progress)->trace.reason;
  return value;
}

nb::typed<nb::object, Reader> Readers::find(const std::string& layout) {
  return readers_.find(layout, [&] { return checked<Reader>(call(compile_, bytes_of(layout))); });
}

void bind_readers(nb::module_& module) {
  nb::class_<PythonProgress>(module, "Progress")
      .def(nb::init<double>())  // a default argument would take nanobind's slower dispatch
      .def(nb::init<>())
      .def_ro("limit_s", &PythonProgress::limit_s)
      .def_rw("handle", &PythonProgress::handle)
      .def_rw("may_overflow", &PythonProgress::may_overflow)
      .def_rw("call", &PythonProgress::call)
      .def_prop_ro("id", [](const PythonProgress& self) { return self.trace.correlation; })
      .def_prop_ro("started_ns", [](const PythonProgress& self) { return self.trace.started_ns; })
      .def_prop_rw(
          "reason", [](const PythonProgress& self) { return self.trace.reason; },
          [](PythonProgress& self, std::string reason) { self.trace.reason = std::move(reason); })
      .def_prop_ro("requests",
                   [](PythonProgress& self) {
                     if (!self.requests) self.requests = nb::dict();
                     return nb::borrow<nb::typed<nb::dict, Any, Any>>(self.requests);
                   })
      .def("left_s", [](PythonProgress& self) { return self.left_s(); });

  using Function = nb::typed<nb::callable, Any(nb::str, Any, nb::bytes, PythonProgress)>;
  nb::class_<Reader>(module, "Reader")
      .def(
          "__init__",
          [](Reader* self, Function function, uint64_t size_bytes, bool is_direct) {
            new (self) Reader{std::move(function), is_direct, size_bytes};
          },
          "function"_a, "size_bytes"_a, "is_direct"_a = true)
      .def_static("of_array",
                  [](nb::object dtype, std::vector<npy_intp> shape, uint64_t size_bytes) {
                    return Reader{{}, true, size_bytes, std::move(dtype), std::move(shape)};
                  })
      .def("giving",
           [](Reader self, nb::typed<nb::callable, Any(nb::str, nb::bytes, Region)> wrap) {
             self.wrap = std::move(wrap);
             return self;
           })
      .def("adopting",
           [](Reader self, const Reader& dense, nb::typed<nb::callable, Any(Any)> adopt) {
             self.dtype = dense.dtype, self.shape = dense.shape, self.adopt = std::move(adopt);
             return self;
           })
      .def("for_trees",
           [](Reader self, nb::handle_t<TreeDecoder> tree) {
             self.tree = nb::borrow(tree);
             return self;
           })
      .def_ro("size_bytes", &Reader::size_bytes)
      .def_ro("is_direct", &Reader::is_direct)
      .def("array_over",
           [](const Reader& self, nb::handle_t<Region> region) -> Any {
             return self.array_over(region);
           })
      .def("adopted", [](const Reader& self, const Region& region, nb::handle make) -> Any {
        const nb::object value = self.adopted(region, make);
        return value ? value : nb::none();
      });

  nb::class_<Readers>(module, "Readers")
      .def(nb::init<nb::typed<nb::callable, Reader(nb::bytes)>>())
      .def("for_item", [](Readers& self, const Item& item) {
        return self.find(item.opened.descriptor.layout);
      });
}

}  // namespace bridge::python
