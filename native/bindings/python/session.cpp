// Session. It converts arguments and results, and passes the session's questions to Python.
#include "gpu/transfer.hpp"
#include "manifests.hpp"
#include "payloads.hpp"
#include "readers.hpp"

namespace bridge::python {
namespace {

// `link` has the methods of `WorkerLink`, under the same names.
class PythonLink : public WorkerLink {
 public:
  explicit PythonLink(nb::object link) : link_(std::move(link)) {}

  std::vector<BlockId> lend_blocks(std::string_view kind, const Payload::Sizes& sizes, bool staging,
                                   Progress& progress) override {
    const nb::object own = nb::find(static_cast<PythonProgress&>(progress));
    return nb::cast<std::vector<BlockId>>(
        call_method(link_, "lend_blocks", kind, sizes, staging, own));
  }
  std::vector<SlotId> lend_slots(uint64_t count) override {
    return nb::cast<std::vector<SlotId>>(call_method(link_, "lend_slots", count));
  }
  void drain_events() override { call_method(link_, "drain_events"); }
  uint64_t find_name(std::string_view name) override {
    return nb::cast<uint64_t>(call_method(link_, "find_name", name));
  }
  void restore(HandleId handle) override { call_method(link_, "restore", handle); }
  bool close_persisted(HandleId handle, bool take) override {
    return nb::cast<bool>(call_method(link_, "close_persisted", handle, take));
  }
  void reattach(const char* cause) override { call_method(link_, "reattach", cause); }
  void refuse(uint64_t size, bool is_copy) override { call_method(link_, "refuse", size, is_copy); }
  void commit() override { call_method(link_, "commit"); }
  void report_events() override { call_method(link_, "report_events"); }

  void sleep(const std::function<void()>& wait) override {
    {
      const GilReleased released;
      wait();
    }
    check_signals();
  }

  // The C client has no GPU memory, and names its handles itself.
  nb::object export_to_gpu(nb::handle payload, const Options& options,
                           const PythonProgress& progress) {
    return call_method(link_, "export_to_gpu", payload, nb::find(options), nb::find(progress));
  }
  void publish(nb::handle ref, const Options& options, const PythonProgress& progress) {
    call_method(link_, "publish", ref, nb::find(options), nb::find(progress));
  }
  nb::object not_found(nb::handle id_or_name) {
    return call_method(link_, "not_found", id_or_name);
  }

 private:
  nb::object link_;
};

struct PythonSession : private PythonLink, Session {
  using PythonLink::export_to_gpu, PythonLink::not_found, PythonLink::publish;

  PythonSession(std::shared_ptr<Attachment> own, nb::object link, uint64_t max_bytes,
                bool may_stage, bool may_mark)
      : PythonLink(std::move(link)),
        Session(std::move(own), *this, {max_bytes, may_stage, may_mark}) {}
};

// The id or name in a Ref, its map or a string.
nb::str text_of(nb::handle ref) {
  static nb::handle slot;  // not by initialiser: importing may let another thread in
  if (!slot) slot = attribute_of("bridge.ref", "ID_SLOT").release();
  const nb::object text =
      ref.type().is(ref_type())
          ? owned(Py_TYPE(slot.ptr())->tp_descr_get(slot.ptr(), ref.ptr(), nullptr))
          : nb::borrow(ref);
  if (PyUnicode_CheckExact(text.ptr()) && PyUnicode_IS_ASCII(text.ptr()) &&
      PyUnicode_GET_LENGTH(text.ptr()) <= Py_ssize_t{kMaxNameCharacters}) {
    return nb::borrow<nb::str>(text);
  }
  return nb::borrow<nb::str>(call(attribute_of("bridge.ref", "id_of"), ref));
}

// Gives its Ref, or None for a transient handle with no name, which no caller refers to.
Any export_value(PythonSession& self, nb::handle value, const Options& options,
                 PythonProgress& progress) {
  const auto make_handle = [&](DescribedPayload& payload) -> Any {
    if (payload.is_for_gpu()) {
      if (nb::object ref = self.export_to_gpu(value, options, progress); !ref.is_none()) return ref;
    }
    const bool is_shared = self.export_value(payload, options, progress);
    payload.finish(is_shared);
    if (options.lifetime.transient && !options.name) return nb::none();
    return make_ref(self.attachment->arena_id(), progress.handle, payload.description(is_shared),
                    options, is_shared);
  };
  const auto run = [&](DescribedPayload& payload) {
    Any ref = make_handle(payload);
    if (options.name) self.publish(ref, options, progress);
    return ref;
  };
  if (DescribedPayload* native = nullptr; nb::try_cast(value, native)) return run(*native);
  PythonPayload payload(value);
  return run(payload);
}

Any import_text(PythonSession& self, const nb::str& text, bool take, bool is_hit,
                Readers& readers) {
  const auto id_or_name = nb::cast<std::string_view>(text);
  Progress progress;
  progress.trace.is_hit = is_hit;
  nb::object value;
  const auto read = [&](HandleId handle, const Opened& opened) {
    const nb::object reader = readers.find(opened.descriptor.layout);
    try {
      value = nb::inst_ptr<Reader>(reader)->read(self, handle, opened, progress.trace);
      return true;
    } catch (const nb::python_error& error) {
      if (is_id(id_or_name) || !error.matches(attribute_of("bridge.errors", "HandleNotFound")))
        throw;
      return false;
    }
  };
  if (self.import_value(id_or_name, take, progress.trace, read)) return value;
  const nb::object error = self.not_found(text);
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

Any import_value(PythonSession& self, nb::handle ref, nb::handle take, Readers& readers) {
  return import_text(self, text_of(ref), static_cast<bool>(nb::bool_(take)), false, readers);
}

void count_hit(PythonSession& self, uint32_t cache, std::string_view id) {
  self.attachment->caches.count_use(cache, parse_id(self.attachment->arena_id(), id));
}

Any import_hit(PythonSession& self, uint32_t cache, const nb::str& id, Readers& readers) {
  count_hit(self, cache, nb::cast<std::string_view>(id));
  return import_text(self, id, false, true, readers);
}

auto content_if_open(const PythonSession& self, HandleId handle) {
  const Attachment& attachment = *self.attachment;
  auto content = handle ? attachment.table.read(handle) : std::nullopt;
  std::atomic_thread_fence(std::memory_order_acquire);
  if (content && !attachment.handles.is_open(handle)) content.reset();
  return content;
}

using Check = nb::typed<nb::callable, bool(nb::bytes)>;

// The value that a name or an encoded key has, if it was built with that fingerprint. If its
// manifest has conditions, `holds` is given its details.
Any import_built(PythonSession& self, uint32_t cache, nb::handle key, const nb::bytes& fingerprint,
                 const Check& holds, Readers& readers, nb::handle otherwise) {
  CacheOps& caches = self.attachment->caches;
  const auto find_entry = [&] {
    return caches.find(cache, view_of(nb::cast<nb::bytes>(key)), false);
  };
  const bool is_name = nb::isinstance<nb::str>(key);
  const HandleId handle =
      is_name ? self.resolve(nb::cast<std::string_view>(key)) : self.run(find_entry);
  const auto content = content_if_open(self, handle);
  if (!content) return nb::borrow(otherwise);
  const std::string& details = content->descriptor.details;
  const auto head = manifest_head(details);
  if (!head || head->fingerprint != view_of(fingerprint)) return nb::borrow(otherwise);
  if (head->has_conditions && !nb::cast<bool>(call(holds, bytes_of(details))))
    return nb::borrow(otherwise);
  caches.count_use(cache, handle);
  return import_text(self, id_text(self.attachment->arena_id(), handle), false, true, readers);
}

// Nothing if another receiver has won it.
std::optional<std::tuple<Any>> accept(PythonSession& self, Item& item, bool answers,
                                      const Reader& reader) {
  Trace trace{item.started_ns, next_correlation_id(), {}};
  self.mark(trace);
  nb::object value;
  const auto read = [&](HandleId handle, const Opened& opened) {
    value = reader.read(self, handle, opened, trace);
  };
  if (!self.accept(item, answers, trace, read)) return std::nullopt;
  return std::tuple<Any>(std::move(value));
}

// False for a name, which only the worker can close.
bool close_by_id(PythonSession& self, nb::handle ref) {
  const nb::str text = text_of(ref);
  const auto id = nb::cast<std::string_view>(text);
  if (is_id(id)) self.close(parse_id(self.attachment->arena_id(), id));
  return is_id(id);
}

// A handle's id, its encoded details, and whether it is persisted.
using Described = std::tuple<nb::str, nb::bytes, bool>;

std::optional<Described> describe(const PythonSession& self, HandleId handle) {
  const Attachment& attachment = *self.attachment;
  const auto content = content_if_open(self, handle);
  if (!content) return std::nullopt;
  return Described(id_text(attachment.arena_id(), handle), bytes_of(content->descriptor.details),
                   attachment.handles.is_persisted(handle));
}

// `find` gives a handle, or zero. It is asked again if that handle has just been replaced.
template <typename Find>
std::optional<Described> describe_found(const PythonSession& self, Find find) {
  for (HandleId tried = 0, handle; (handle = find()) && handle != tried; tried = handle) {
    if (auto described = describe(self, handle)) return described;
  }
  return std::nullopt;
}

std::optional<Described> describe_entry(PythonSession& self, uint32_t cache, const nb::bytes& key) {
  return describe_found(self, [&] {
    return self.run([&] { return self.attachment->caches.find(cache, view_of(key), false); });
  });
}

std::optional<Described> describe_named(PythonSession& self, std::string_view name) {
  return describe_found(self, [&] { return self.resolve(name); });
}

// By the version's number.
std::map<uint32_t, Described> describe_versions(PythonSession& self, uint32_t cache,
                                                const nb::bytes& key) {
  const auto versions =
      self.run([&] { return self.attachment->caches.versions(cache, view_of(key)); });
  std::map<uint32_t, Described> found;
  for (const auto& [version, handle] : versions) {
    if (auto described = describe(self, handle)) found.emplace(version, std::move(*described));
  }
  return found;
}

void seal(PythonSession& self, const std::vector<Buffer>& buffers, const nb::bytes& layout,
          const nb::bytes& details, const Options& options, PythonProgress& progress,
          std::optional<nb::typed<nb::callable, Any(int)>> before) {
  std::function<void(HandleId)> tell;
  if (before) tell = [&](HandleId handle) { call(*before, nb::int_(handle)); };
  self.seal(buffers, {std::string(view_of(layout)), std::string(view_of(details))}, options,
            progress, tell);
}

// Gives its Ref. `owner` keeps the buffers mapped until the streams have written them.
Any seal_after(PythonSession& self, const std::vector<std::pair<gpu::Device*, uintptr_t>>& streams,
               const std::vector<Buffer>& buffers, nb::handle owner, const Description& description,
               bool is_shared, const Options& options, PythonProgress& progress) {
  std::vector<gpu::Writer> writers;
  for (const auto& [device, stream] : streams) writers.emplace_back(device, gpu::as_stream(stream));
  const Descriptor descriptor = Session::with_options(description.descriptor, options);
  const gpu::Hold hold = keep(owner);
  self.begin_seal(options);
  self.run([&] {
    const GilReleased released;
    return progress.handle = gpu::seal_after(writers, buffers, descriptor, options.lifetime,
                                             progress.trace, hold);
  });
  self.finish_seal(options, progress);
  return make_ref(self.attachment->arena_id(), progress.handle, description, options, is_shared);
}

}  // namespace

void bind_session(nb::module_& module) {
  using Self = PythonSession;
  nb::class_<Self>(module, "Session")
      .def(nb::init<std::shared_ptr<Attachment>, nb::object, uint64_t, bool, bool>(),
           "attachment"_a, "link"_a, "max_bytes"_a, "may_stage"_a, "may_mark"_a = false)
      .def_prop_ro("attachment", [](const Self& self) { return self.attachment; })
      .def("require_worker",
           [](Self& self) { self.run([&] { return self.attachment->require_worker(), true; }); })
      .def("allocate",
           [](Self& self, std::string_view kind, const Payload::Sizes& sizes, bool staging,
              PythonProgress& progress) { return self.allocate(kind, sizes, staging, progress); })
      .def("allocate_array",
           [](Self& self, const Reader& reader, PythonProgress& progress) -> Any {
             return reader.array_over(nb::cast(self.allocate_array(reader.size_bytes, progress)));
           })
      .def("allocate_own",
           [](Self& self, uint64_t size, PythonProgress& progress) {
             return self.attachment->writers.as_own(self.allocate_array(size, progress));
           })
      .def("share",
           [](Self& self, uintptr_t address, uint64_t size, bool is_mutable) {
             const auto* const data = reinterpret_cast<const std::byte*>(address);
             return self.share(PrivateMappings::original_of(data, size), size, {is_mutable});
           })
      .def("export", &export_value)
      .def("seal", &seal, "buffers"_a, "layout"_a, "details"_a, "options"_a, "progress"_a,
           "before"_a = nb::none())
      .def("stage", [](Self& self, DescribedPayload& payload,
                       PythonProgress& progress) { return self.stage(payload, progress); })
      .def("seal_after", &seal_after)
      .def("renew_on_device",
           [](Self& self, gpu::Device& device, uint64_t size, bool staging) {
             return self.run([&] {
               return self.attachment->require_worker(),
                      gpu::renew(*self.attachment, device, size, staging);
             });
           })
      .def("import_value", &import_value, nb::arg().none(), nb::arg().none(), nb::arg())
      .def("open", [](Self& self, HandleId handle) { return self.open(handle); })
      .def("await_ready",
           [](Self& self, HandleId handle, double wait_s) -> std::optional<bool> {
             const Status status = self.await_ready(handle, wait_s);
             return status == Status::kPending ? std::nullopt
                                               : std::optional(status == Status::kOpen);
           })
      .def(
          "report_import",
          [](Self& self, HandleId handle, const nb::bytes& layout, const PythonProgress& progress) {
            self.report_import(handle, view_of(layout), progress.trace);
          })
      .def("close", [](Self& self, HandleId handle) { self.close(handle); })
      // For the worker. True for the one caller that closed it.
      .def("close_as",
           [](Self& self, HandleId handle, std::string_view ending) {
             return self.run(
                 [&] { return self.attachment->handles.close(handle, ending_named(ending)); });
           })
      .def("find_cached",
           [](Self& self, uint32_t cache, const nb::bytes& key,
              bool is_use) -> std::optional<nb::str> {
             const HandleId handle = self.run(
                 [&] { return self.attachment->caches.find(cache, view_of(key), is_use); });
             if (!handle) return std::nullopt;
             return id_text(self.attachment->arena_id(), handle);
           })
      .def("describe_entry", &describe_entry)
      .def("describe_named", &describe_named)
      .def("describe_versions", &describe_versions)
      .def("count_hit", &count_hit)
      .def("import_hit", &import_hit)
      .def("import_built", &import_built)
      .def("count_miss",
           [](Self& self, uint32_t cache) { self.attachment->caches.count_use(cache, 0); })
      .def("erase_cached",
           [](Self& self, uint32_t cache, const nb::bytes& key) {
             return self.run([&] { return self.attachment->caches.erase(cache, view_of(key)); });
           })
      .def("close_by_id", &close_by_id, nb::arg().none())
      .def("send", [](Self& self, ChannelId channel, bool as_request, PythonProgress& progress,
                      double wait_s) { return self.send(channel, as_request, progress, wait_s); })
      .def("withdraw", [](Self& self, PythonProgress& progress) { self.withdraw(progress); })
      .def("peek", [](Self& self, ChannelId channel, uint64_t group,
                      double wait_s) { return self.peek({channel, group}, wait_s); })
      .def("peek_for", [](Self& self, ChannelId channel, uint64_t group,
                          uint64_t session) { return self.peek({channel, group, session}, 0); })
      .def("acknowledge",
           [](Self& self, ChannelId channel, ClaimId claim, uint64_t session) {
             return self.acknowledge(channel, claim, session);
           })
      .def("peek_reply", [](Self& self, const PythonProgress& request,
                            double wait_s) { return self.peek_reply(request, wait_s); })
      .def("accept", &accept)
      .def("keep", [](Self& self, Item& item) { return self.keep(item); })
      .def(
          "claim",
          [](Self& self, Item& item, bool answers, uint64_t session) {
            return self.claim(item, answers, session);
          },
          "item"_a, "answers"_a, "session"_a = 0)
      .def(
          "answer",
          [](Self& self, uint64_t call, HandleId handle, bool is_failure, uint64_t session) {
            self.answer(call, handle, is_failure, session);
          },
          "call"_a, "handle"_a, "is_failure"_a = false, "session"_a = 0);
}

}  // namespace bridge::python
