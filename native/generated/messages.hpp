// Generated from bridge/wire by `python -m codegen`. Do not edit it.
// clang-format off
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace bridge::wire {

// A value that stays as MessagePack. It is empty if it was left out.
struct Encoded {
  std::string bytes;
};

// `each_field` calls `visit(key, field, has_its_default)` for each field of a message.

struct Request {
  uint64_t v{1};
  uint64_t id{0};
  std::string token{""};
  std::string session{""};
  uint64_t pid{0};
  int64_t rank{-1};
  std::string retry{""};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("v", self.v, self.v == 1);
    visit("id", self.id, self.id == 0);
    visit("token", self.token, self.token == "");
    visit("session", self.session, self.session == "");
    visit("pid", self.pid, self.pid == 0);
    visit("rank", self.rank, self.rank == -1);
    visit("retry", self.retry, self.retry == "");
  }
};

struct Failure {
  std::string code{};
  std::string message{};
  std::string reason{""};
  std::string stored_kind{""};
  bool timed_out{false};
  bool lost{false};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("code", self.code, false);
    visit("message", self.message, false);
    visit("reason", self.reason, self.reason == "");
    visit("stored_kind", self.stored_kind, self.stored_kind == "");
    visit("timed_out", self.timed_out, self.timed_out == false);
    visit("lost", self.lost, self.lost == false);
  }
};

struct Reply {
  uint64_t id{};
  bool ok{};
  Encoded result{};
  std::optional<Failure> error{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("id", self.id, false);
    visit("ok", self.ok, false);
    visit("result", self.result, self.result.bytes.empty());
    visit("error", self.error, !self.error);
  }
};

struct AttachGrant {
  uint64_t area{0};
  uint64_t session{0};
  std::string token{""};
  std::optional<Failure> error{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("board", self.area, self.area == 0);
    visit("session", self.session, self.session == 0);
    visit("token", self.token, self.token == "");
    visit("error", self.error, !self.error);
  }
};

struct Layout {
  std::string kind{};
  std::optional<std::string> dtype{};
  std::vector<int64_t> shape{};
  uint64_t size_bytes{};
  std::string route{"staged"};
  std::optional<std::vector<int64_t>> strides{};
  std::string form{"table"};
  bool is_mutable{false};
  std::string device{"cpu"};
  std::optional<std::string> uuid{};
  std::optional<std::string> framework{};
  std::optional<std::string> name{};
  bool trusted{false};
  std::optional<std::string> python_type{};
  std::optional<uint64_t> rebuilt_bytes{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("kind", self.kind, false);
    visit("dtype", self.dtype, false);
    visit("shape", self.shape, false);
    visit("size_bytes", self.size_bytes, false);
    visit("route", self.route, self.route == "staged");
    visit("strides", self.strides, !self.strides);
    visit("form", self.form, self.form == "table");
    visit("mutable", self.is_mutable, self.is_mutable == false);
    visit("device", self.device, self.device == "cpu");
    visit("uuid", self.uuid, !self.uuid);
    visit("framework", self.framework, !self.framework);
    visit("name", self.name, !self.name);
    visit("trusted", self.trusted, self.trusted == false);
    visit("python_type", self.python_type, !self.python_type);
    visit("rebuilt_bytes", self.rebuilt_bytes, !self.rebuilt_bytes);
  }
};

struct Details {
  std::optional<Encoded> built{};
  std::string owner{"python"};
  Encoded metadata{};
  std::optional<Encoded> fields{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("built", self.built, !self.built);
    visit("owner", self.owner, self.owner == "python");
    visit("metadata", self.metadata, self.metadata.bytes.empty());
    visit("fields", self.fields, !self.fields);
  }
};

struct Switches {
  bool enabled{true};
  bool dlpack{true};
  bool arrow{true};
  bool allow_fallback{true};
  bool strict{false};
  bool marks{true};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("enabled", self.enabled, self.enabled == true);
    visit("dlpack", self.dlpack, self.dlpack == true);
    visit("arrow", self.arrow, self.arrow == true);
    visit("allow_fallback", self.allow_fallback, self.allow_fallback == true);
    visit("strict", self.strict, self.strict == false);
    visit("marks", self.marks, self.marks == true);
  }
};

struct Welcome {
  uint64_t version{};
  uint64_t pid{};
  std::string arena{};
  uint64_t capacity_bytes{};
  uint64_t max_bytes{};
  uint64_t max_frame_bytes{};
  double lease_s{};
  Switches switches{};
  std::string telemetry{};
  std::optional<uint64_t> device_max_bytes{};
  std::optional<std::string> listen{};
  bool has_data_dir{false};
  std::string release{""};
  double uptime_s{0.0};
  uint64_t restarts{0};
  bool sees_process{false};
  Encoded settings{};
  bool keeps_versions{false};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("version", self.version, false);
    visit("pid", self.pid, false);
    visit("arena", self.arena, false);
    visit("capacity_bytes", self.capacity_bytes, false);
    visit("max_bytes", self.max_bytes, false);
    visit("max_frame_bytes", self.max_frame_bytes, false);
    visit("lease_s", self.lease_s, false);
    visit("switches", self.switches, false);
    visit("telemetry", self.telemetry, false);
    visit("device_max_bytes", self.device_max_bytes, !self.device_max_bytes);
    visit("listen", self.listen, !self.listen);
    visit("has_data_dir", self.has_data_dir, self.has_data_dir == false);
    visit("release", self.release, self.release == "");
    visit("uptime_s", self.uptime_s, self.uptime_s == 0.0);
    visit("restarts", self.restarts, self.restarts == 0);
    visit("sees_process", self.sees_process, self.sees_process == false);
    visit("settings", self.settings, self.settings.bytes.empty());
    visit("keeps_versions", self.keeps_versions, self.keeps_versions == false);
  }
};

struct Hello : Request {
  using Result = Welcome;
  static constexpr const char* kOp = "hello";
  bool stays{false};
  uint64_t process{0};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("stays", self.stays, self.stays == false);
    visit("process", self.process, self.process == 0);
  }
};

struct Pong {
  bool keeps_handles{false};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("keeps_handles", self.keeps_handles, self.keeps_handles == false);
  }
};

struct Ping : Request {
  using Result = Pong;
  static constexpr const char* kOp = "ping";
  uint64_t process{0};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("process", self.process, self.process == 0);
  }
};

struct Done {
  template <typename Self, typename Visit>
  static void each_field(Self&, Visit) {
  }
};

struct Bye : Request {
  using Result = Done;
  static constexpr const char* kOp = "bye";
  uint64_t process{0};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("process", self.process, self.process == 0);
  }
};

struct Stop : Request {
  using Result = Done;
  static constexpr const char* kOp = "stop";
  bool force{false};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("force", self.force, self.force == false);
  }
};

struct Retired {
  bool is_stopping{};
  Encoded settings{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("is_stopping", self.is_stopping, false);
    visit("settings", self.settings, self.settings.bytes.empty());
  }
};

struct Retire : Request {
  using Result = Retired;
  static constexpr const char* kOp = "retire";
  std::string build{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("build", self.build, false);
  }
};

struct DiskStats {
  uint64_t used_bytes{};
  uint64_t capacity_bytes{};
  uint64_t spilled_bytes{};
  uint64_t persisted_bytes{};
  uint64_t persisted{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("used_bytes", self.used_bytes, false);
    visit("capacity_bytes", self.capacity_bytes, false);
    visit("spilled_bytes", self.spilled_bytes, false);
    visit("persisted_bytes", self.persisted_bytes, false);
    visit("persisted", self.persisted, false);
  }
};

struct Stats {
  uint64_t handles{};
  uint64_t used_bytes{};
  uint64_t capacity_bytes{};
  uint64_t clients{};
  Encoded devices{};
  std::optional<DiskStats> disk{};
  uint64_t cached_bytes{0};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("handles", self.handles, false);
    visit("used_bytes", self.used_bytes, false);
    visit("capacity_bytes", self.capacity_bytes, false);
    visit("clients", self.clients, false);
    visit("devices", self.devices, self.devices.bytes.empty());
    visit("disk", self.disk, !self.disk);
    visit("cached_bytes", self.cached_bytes, self.cached_bytes == 0);
  }
};

struct GetStats : Request {
  using Result = Stats;
  static constexpr const char* kOp = "stats";
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
  }
};

struct Activity {
  double since_s{};
  double clock_s{};
  uint64_t transfers{};
  uint64_t moved_bytes{};
  uint64_t copied_bytes{};
  Encoded latency{};
  Encoded fallbacks{};
  Encoded holders{};
  uint64_t waiting{0};
  std::optional<uint64_t> saved_bytes{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("since_s", self.since_s, false);
    visit("clock_s", self.clock_s, false);
    visit("transfers", self.transfers, false);
    visit("moved_bytes", self.moved_bytes, false);
    visit("copied_bytes", self.copied_bytes, false);
    visit("latency", self.latency, false);
    visit("fallbacks", self.fallbacks, false);
    visit("holders", self.holders, false);
    visit("waiting", self.waiting, self.waiting == 0);
    visit("saved_bytes", self.saved_bytes, !self.saved_bytes);
  }
};

struct GetActivity : Request {
  using Result = Activity;
  static constexpr const char* kOp = "activity";
  double keep_s{10};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("keep_s", self.keep_s, self.keep_s == 10);
  }
};

struct Listing {
  Encoded entries{};
  bool more{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("entries", self.entries, false);
    visit("more", self.more, false);
  }
};

struct List : Request {
  using Result = Listing;
  static constexpr const char* kOp = "list";
  std::string after{""};
  uint64_t limit{1000};
  bool largest{false};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("after", self.after, self.after == "");
    visit("limit", self.limit, self.limit == 1000);
    visit("largest", self.largest, self.largest == false);
  }
};

struct PinnedListing {
  Encoded blocks{};
  uint64_t count{};
  uint64_t pinned_bytes{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("blocks", self.blocks, false);
    visit("count", self.count, false);
    visit("pinned_bytes", self.pinned_bytes, false);
  }
};

struct ListPinned : Request {
  using Result = PinnedListing;
  static constexpr const char* kOp = "pinned";
  uint64_t limit{1000};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("limit", self.limit, self.limit == 1000);
  }
};

struct Lent {
  uint64_t block{0};
  std::vector<uint64_t> slots{};
  std::vector<uint64_t> blocks{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("block", self.block, self.block == 0);
    visit("slots", self.slots, self.slots.empty());
    visit("blocks", self.blocks, self.blocks.empty());
  }
};

struct Loan : Request {
  using Result = Lent;
  static constexpr const char* kOp = "loan";
  std::string kind{};
  uint64_t size_bytes{};
  bool staged{false};
  std::optional<double> wait_s{0};
  std::optional<std::string> gpu{};
  std::optional<std::vector<uint64_t>> buffers{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("kind", self.kind, false);
    visit("size_bytes", self.size_bytes, false);
    visit("staged", self.staged, self.staged == false);
    visit("wait_s", self.wait_s, self.wait_s == 0);
    visit("gpu", self.gpu, !self.gpu);
    visit("buffers", self.buffers, !self.buffers);
  }
};

struct Reserve : Request {
  using Result = Lent;
  static constexpr const char* kOp = "reserve";
  uint64_t slots{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("slots", self.slots, false);
  }
};

struct Segment {
  Encoded ipc_handle{};
  uint64_t size_bytes{};
  std::string gpu{""};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("ipc_handle", self.ipc_handle, false);
    visit("size_bytes", self.size_bytes, false);
    visit("gpu", self.gpu, self.gpu == "");
  }
};

struct GetSegment : Request {
  using Result = Segment;
  static constexpr const char* kOp = "segment";
  uint64_t segment{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("segment", self.segment, false);
  }
};

struct Download : Request {
  using Result = Lent;
  static constexpr const char* kOp = "download";
  std::string ref{};
  std::string reason{};
  std::optional<double> wait_s{};
  uint64_t correlation_id{};
  bool marks{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("ref", self.ref, false);
    visit("reason", self.reason, false);
    visit("wait_s", self.wait_s, false);
    visit("correlation_id", self.correlation_id, false);
    visit("marks", self.marks, false);
  }
};

struct Marks : Request {
  using Result = Done;
  static constexpr const char* kOp = "marks";
  Encoded spans{};
  uint64_t lost{0};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("spans", self.spans, false);
    visit("lost", self.lost, self.lost == 0);
  }
};

struct Rebuilt : Request {
  using Result = Done;
  static constexpr const char* kOp = "rebuilt";
  std::string ref{};
  Encoded layout{};
  uint64_t shared_bytes{};
  uint64_t copied_bytes{};
  std::string part{};
  std::string remedy{};
  double duration_s{0};
  uint64_t correlation_id{0};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("ref", self.ref, false);
    visit("layout", self.layout, false);
    visit("shared_bytes", self.shared_bytes, false);
    visit("copied_bytes", self.copied_bytes, false);
    visit("part", self.part, false);
    visit("remedy", self.remedy, false);
    visit("duration_s", self.duration_s, self.duration_s == 0);
    visit("correlation_id", self.correlation_id, self.correlation_id == 0);
  }
};

struct Ref {
  std::string kind{};
  std::string device{};
  std::optional<std::string> dtype{};
  std::vector<int64_t> shape{};
  std::string owner{};
  std::string ref{};
  bool copy{};
  uint64_t bytes{};
  Encoded metadata{};
  std::string route{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("kind", self.kind, false);
    visit("device", self.device, false);
    visit("dtype", self.dtype, false);
    visit("shape", self.shape, false);
    visit("owner", self.owner, false);
    visit("ref", self.ref, false);
    visit("copy", self.copy, false);
    visit("bytes", self.bytes, false);
    visit("metadata", self.metadata, false);
    visit("route", self.route, false);
  }
};

struct Written {
  std::optional<Ref> ref{};
  uint64_t transfer{0};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("ref", self.ref, !self.ref);
    visit("transfer", self.transfer, self.transfer == 0);
  }
};

struct Home {
  std::string device{};
  std::string uuid{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("device", self.device, false);
    visit("uuid", self.uuid, false);
  }
};

struct Export : Request {
  using Result = Written;
  static constexpr const char* kOp = "export";
  std::string kind{"dlpack"};
  std::optional<std::string> dtype{};
  std::optional<std::vector<int64_t>> shape{};
  std::optional<uint64_t> size_bytes{};
  std::optional<Encoded> fields{};
  std::string form{"table"};
  std::string owner{"external"};
  Encoded metadata{};
  std::optional<double> ttl_s{};
  std::optional<double> wait_s{0};
  std::string reason{"not_attached"};
  std::optional<Home> home{};
  std::optional<std::string> framework{};
  uint64_t correlation_id{0};
  bool marks{true};
  std::optional<std::string> name{};
  bool transient{false};
  std::optional<std::vector<uint64_t>> buffers{};
  std::optional<bool> persist{};
  uint64_t cache{0};
  Encoded key{};
  std::optional<std::string> python_type{};
  std::optional<uint64_t> rebuilt_bytes{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("kind", self.kind, self.kind == "dlpack");
    visit("dtype", self.dtype, !self.dtype);
    visit("shape", self.shape, !self.shape);
    visit("size_bytes", self.size_bytes, !self.size_bytes);
    visit("fields", self.fields, !self.fields);
    visit("form", self.form, self.form == "table");
    visit("owner", self.owner, self.owner == "external");
    visit("metadata", self.metadata, self.metadata.bytes.empty());
    visit("ttl_s", self.ttl_s, !self.ttl_s);
    visit("wait_s", self.wait_s, self.wait_s == 0);
    visit("reason", self.reason, self.reason == "not_attached");
    visit("home", self.home, !self.home);
    visit("framework", self.framework, !self.framework);
    visit("correlation_id", self.correlation_id, self.correlation_id == 0);
    visit("marks", self.marks, self.marks == true);
    visit("name", self.name, !self.name);
    visit("transient", self.transient, self.transient == false);
    visit("buffers", self.buffers, !self.buffers);
    visit("persist", self.persist, !self.persist);
    visit("cache", self.cache, self.cache == 0);
    visit("key", self.key, self.key.bytes.empty());
    visit("python_type", self.python_type, !self.python_type);
    visit("rebuilt_bytes", self.rebuilt_bytes, !self.rebuilt_bytes);
  }
};

struct Write : Request {
  using Result = Written;
  static constexpr const char* kOp = "write";
  uint64_t transfer{};
  uint64_t offset{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("transfer", self.transfer, false);
    visit("offset", self.offset, false);
  }
};

struct Opened {
  Ref ref{};
  std::string form{"table"};
  std::optional<Encoded> fields{};
  uint64_t transfer{0};
  std::optional<Home> home{};
  std::optional<std::string> framework{};
  std::optional<std::string> call{};
  std::optional<std::string> receipt{};
  std::optional<std::string> name{};
  std::optional<std::string> claim{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("ref", self.ref, false);
    visit("form", self.form, self.form == "table");
    visit("fields", self.fields, !self.fields);
    visit("transfer", self.transfer, self.transfer == 0);
    visit("home", self.home, !self.home);
    visit("framework", self.framework, !self.framework);
    visit("call", self.call, !self.call);
    visit("receipt", self.receipt, !self.receipt);
    visit("name", self.name, !self.name);
    visit("claim", self.claim, !self.claim);
  }
};

struct Import : Request {
  using Result = Opened;
  static constexpr const char* kOp = "import";
  std::string ref{};
  std::optional<std::string> kind{};
  bool take{false};
  std::optional<uint64_t> piece_bytes{};
  std::string reason{"not_attached"};
  std::optional<double> wait_s{30};
  uint64_t correlation_id{0};
  bool marks{true};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("ref", self.ref, false);
    visit("kind", self.kind, !self.kind);
    visit("take", self.take, self.take == false);
    visit("piece_bytes", self.piece_bytes, !self.piece_bytes);
    visit("reason", self.reason, self.reason == "not_attached");
    visit("wait_s", self.wait_s, self.wait_s == 30);
    visit("correlation_id", self.correlation_id, self.correlation_id == 0);
    visit("marks", self.marks, self.marks == true);
  }
};

struct Read : Request {
  using Result = Done;
  static constexpr const char* kOp = "read";
  uint64_t transfer{};
  uint64_t offset{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("transfer", self.transfer, false);
    visit("offset", self.offset, false);
  }
};

struct Closed {
  std::optional<Ref> ref{};
  std::optional<std::string> name{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("ref", self.ref, !self.ref);
    visit("name", self.name, !self.name);
  }
};

struct Close : Request {
  using Result = Closed;
  static constexpr const char* kOp = "close";
  std::string ref{};
  bool take{false};
  bool describe{false};
  bool unused{false};
  bool unreferenced{false};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("ref", self.ref, false);
    visit("take", self.take, self.take == false);
    visit("describe", self.describe, self.describe == false);
    visit("unused", self.unused, self.unused == false);
    visit("unreferenced", self.unreferenced, self.unreferenced == false);
  }
};

struct Cancel : Request {
  using Result = Done;
  static constexpr const char* kOp = "cancel";
  std::optional<uint64_t> request{};
  std::optional<uint64_t> transfer{};
  std::optional<std::string> call{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("request", self.request, !self.request);
    visit("transfer", self.transfer, !self.transfer);
    visit("call", self.call, !self.call);
  }
};

struct Found {
  Ref ref{};
  uint64_t place{0};
  bool persisted{false};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("ref", self.ref, false);
    visit("place", self.place, self.place == 0);
    visit("persisted", self.persisted, self.persisted == false);
  }
};

struct Lookup : Request {
  using Result = Found;
  static constexpr const char* kOp = "lookup";
  std::string name{};
  std::string newer_than{""};
  std::optional<double> wait_s{0};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("name", self.name, false);
    visit("newer_than", self.newer_than, self.newer_than == "");
    visit("wait_s", self.wait_s, self.wait_s == 0);
  }
};

struct Publish : Request {
  using Result = Done;
  static constexpr const char* kOp = "publish";
  std::string ref{};
  std::optional<bool> persist{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("ref", self.ref, false);
    visit("persist", self.persist, !self.persist);
  }
};

struct NameListing {
  Encoded names{};
  bool more{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("names", self.names, false);
    visit("more", self.more, false);
  }
};

struct ListNames : Request {
  using Result = NameListing;
  static constexpr const char* kOp = "names";
  std::string prefix{""};
  std::string after{""};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("prefix", self.prefix, self.prefix == "");
    visit("after", self.after, self.after == "");
  }
};

struct Restore : Request {
  using Result = Done;
  static constexpr const char* kOp = "restore";
  std::string ref{};
  std::optional<double> wait_s{0};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("ref", self.ref, false);
    visit("wait_s", self.wait_s, self.wait_s == 0);
  }
};

struct Lock : Request {
  using Result = Done;
  static constexpr const char* kOp = "lock";
  std::string name{};
  uint64_t ticket{};
  std::string scope{""};
  bool stay{false};
  std::optional<double> wait_s{0};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("name", self.name, false);
    visit("ticket", self.ticket, false);
    visit("scope", self.scope, self.scope == "");
    visit("stay", self.stay, self.stay == false);
    visit("wait_s", self.wait_s, self.wait_s == 0);
  }
};

struct Unlocked {
  bool was_held{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("was_held", self.was_held, false);
  }
};

struct Unlock : Request {
  using Result = Unlocked;
  static constexpr const char* kOp = "unlock";
  uint64_t ticket{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("ticket", self.ticket, false);
  }
};

struct CacheStats {
  std::string name{};
  uint64_t cache{};
  uint64_t max_bytes{};
  uint64_t entries{};
  uint64_t used_bytes{};
  uint64_t hits{};
  uint64_t misses{};
  uint64_t evictions{};
  uint64_t versions{0};
  std::optional<double> ttl_s{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("name", self.name, false);
    visit("cache", self.cache, false);
    visit("max_bytes", self.max_bytes, false);
    visit("entries", self.entries, false);
    visit("used_bytes", self.used_bytes, false);
    visit("hits", self.hits, false);
    visit("misses", self.misses, false);
    visit("evictions", self.evictions, false);
    visit("versions", self.versions, self.versions == 0);
    visit("ttl_s", self.ttl_s, !self.ttl_s);
  }
};

struct OpenCache : Request {
  using Result = CacheStats;
  static constexpr const char* kOp = "cache";
  std::string name{};
  std::optional<uint64_t> max_bytes{};
  std::optional<double> ttl_s{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("name", self.name, false);
    visit("max_bytes", self.max_bytes, !self.max_bytes);
    visit("ttl_s", self.ttl_s, !self.ttl_s);
  }
};

struct CacheListing {
  Encoded caches{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("caches", self.caches, false);
  }
};

struct ListCaches : Request {
  using Result = CacheListing;
  static constexpr const char* kOp = "caches";
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
  }
};

struct FoundKey {
  std::optional<std::string> ref{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("ref", self.ref, false);
  }
};

struct FindKey : Request {
  using Result = FoundKey;
  static constexpr const char* kOp = "find";
  uint64_t cache{};
  Encoded key{};
  bool use{true};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("cache", self.cache, false);
    visit("key", self.key, false);
    visit("use", self.use, self.use == true);
  }
};

struct Erased {
  bool existed{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("existed", self.existed, false);
  }
};

struct EraseKey : Request {
  using Result = Erased;
  static constexpr const char* kOp = "erase";
  uint64_t cache{};
  Encoded key{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("cache", self.cache, false);
    visit("key", self.key, false);
  }
};

struct KeyListing {
  Encoded keys{};
  uint64_t cursor{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("keys", self.keys, false);
    visit("cursor", self.cursor, false);
  }
};

struct ListKeys : Request {
  using Result = KeyListing;
  static constexpr const char* kOp = "keys";
  uint64_t cache{};
  uint64_t cursor{0};
  bool versions{false};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("cache", self.cache, false);
    visit("cursor", self.cursor, self.cursor == 0);
    visit("versions", self.versions, self.versions == false);
  }
};

struct Defaulted {
  bool is_own{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("is_own", self.is_own, false);
  }
};

struct SetDefault : Request {
  using Result = Defaulted;
  static constexpr const char* kOp = "set_default";
  uint64_t cache{};
  Encoded key{};
  std::string ref{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("cache", self.cache, false);
    visit("key", self.key, false);
    visit("ref", self.ref, false);
  }
};

struct LatestBuild {
  Encoded parts{};
  std::optional<uint64_t> pid{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("parts", self.parts, false);
    visit("pid", self.pid, false);
  }
};

struct Turn {
  bool is_granted{};
  bool is_building{false};
  std::optional<uint64_t> pid{};
  std::optional<LatestBuild> latest{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("is_granted", self.is_granted, false);
    visit("is_building", self.is_building, self.is_building == false);
    visit("pid", self.pid, !self.pid);
    visit("latest", self.latest, !self.latest);
  }
};

struct Build : Request {
  using Result = Turn;
  static constexpr const char* kOp = "build";
  std::string lock{};
  uint64_t ticket{};
  std::string label{};
  std::string family{""};
  std::vector<uint64_t> within{};
  std::optional<double> wait_s{0};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("lock", self.lock, false);
    visit("ticket", self.ticket, false);
    visit("label", self.label, false);
    visit("family", self.family, self.family == "");
    visit("within", self.within, self.within.empty());
    visit("wait_s", self.wait_s, self.wait_s == 0);
  }
};

struct Kept {
  std::string ref{};
  std::optional<LatestBuild> latest{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("ref", self.ref, false);
    visit("latest", self.latest, false);
  }
};

struct Shelf {
  Encoded key{};
  std::optional<uint64_t> cache{};
  std::optional<std::string> name{};
  bool has_entry{false};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("key", self.key, false);
    visit("cache", self.cache, !self.cache);
    visit("name", self.name, !self.name);
    visit("has_entry", self.has_entry, self.has_entry == false);
  }
};

struct Keep : Request {
  using Result = Kept;
  static constexpr const char* kOp = "keep";
  Shelf shelf{};
  std::string ref{};
  Encoded manifest{};
  uint64_t ticket{0};
  std::string family{""};
  std::string reason{""};
  Encoded replaces{};
  std::optional<bool> persist{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("shelf", self.shelf, false);
    visit("ref", self.ref, false);
    visit("manifest", self.manifest, false);
    visit("ticket", self.ticket, self.ticket == 0);
    visit("family", self.family, self.family == "");
    visit("reason", self.reason, self.reason == "");
    visit("replaces", self.replaces, self.replaces.bytes.empty());
    visit("persist", self.persist, !self.persist);
  }
};

struct Use : Request {
  using Result = FoundKey;
  static constexpr const char* kOp = "use";
  Shelf shelf{};
  std::optional<std::string> ref{};
  bool to_front{false};
  std::optional<bool> persist{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("shelf", self.shelf, false);
    visit("ref", self.ref, !self.ref);
    visit("to_front", self.to_front, self.to_front == false);
    visit("persist", self.persist, !self.persist);
  }
};

struct VersionListing {
  std::optional<Encoded> front{};
  Encoded behind{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("front", self.front, false);
    visit("behind", self.behind, false);
  }
};

struct ListVersions : Request {
  using Result = VersionListing;
  static constexpr const char* kOp = "versions";
  Shelf shelf{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("shelf", self.shelf, false);
  }
};

struct BuiltListing {
  Encoded entries{};
  bool more{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("entries", self.entries, false);
    visit("more", self.more, false);
  }
};

struct ListBuilt : Request {
  using Result = BuiltListing;
  static constexpr const char* kOp = "built";
  uint64_t limit{1000};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("limit", self.limit, self.limit == 1000);
  }
};

struct Port {
  uint64_t channel{};
  uint64_t depth{};
  std::string overflow{};
  uint64_t queue{0};
  uint64_t group{0};
  bool is_late{false};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("channel", self.channel, false);
    visit("depth", self.depth, false);
    visit("overflow", self.overflow, false);
    visit("queue", self.queue, self.queue == 0);
    visit("group", self.group, self.group == 0);
    visit("is_late", self.is_late, self.is_late == false);
  }
};

struct Open : Request {
  using Result = Port;
  static constexpr const char* kOp = "open";
  std::string name{};
  std::optional<std::string> group{};
  std::optional<uint64_t> depth{};
  std::optional<std::string> overflow{};
  bool durable{false};
  std::optional<uint64_t> senders{};
  std::optional<uint64_t> max_tries{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("name", self.name, false);
    visit("group", self.group, !self.group);
    visit("depth", self.depth, !self.depth);
    visit("overflow", self.overflow, !self.overflow);
    visit("durable", self.durable, self.durable == false);
    visit("senders", self.senders, !self.senders);
    visit("max_tries", self.max_tries, !self.max_tries);
  }
};

struct Join : Request {
  using Result = Port;
  static constexpr const char* kOp = "join";
  uint64_t channel{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("channel", self.channel, false);
  }
};

struct Leave : Request {
  using Result = Done;
  static constexpr const char* kOp = "leave";
  uint64_t channel{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("channel", self.channel, false);
  }
};

struct Finish : Request {
  using Result = Done;
  static constexpr const char* kOp = "finish";
  uint64_t channel{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("channel", self.channel, false);
  }
};

struct Reopened {
  bool is_open{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("is_open", self.is_open, false);
  }
};

struct Reopen : Request {
  using Result = Reopened;
  static constexpr const char* kOp = "reopen";
  uint64_t channel{};
  bool receives{false};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("channel", self.channel, false);
    visit("receives", self.receives, self.receives == false);
  }
};

struct Delete : Request {
  using Result = Done;
  static constexpr const char* kOp = "delete";
  uint64_t channel{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("channel", self.channel, false);
  }
};

struct DeleteGroup : Request {
  using Result = Done;
  static constexpr const char* kOp = "delete_group";
  uint64_t channel{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("channel", self.channel, false);
  }
};

struct ChannelStats {
  uint64_t queued{};
  uint64_t claimed{};
  uint64_t dropped{};
  uint64_t redelivered{};
  uint64_t set_aside{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("queued", self.queued, false);
    visit("claimed", self.claimed, false);
    visit("dropped", self.dropped, false);
    visit("redelivered", self.redelivered, false);
    visit("set_aside", self.set_aside, false);
  }
};

struct ChannelReport {
  ChannelStats stats{};
  std::string full{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("stats", self.stats, false);
    visit("full", self.full, false);
  }
};

struct GetChannel : Request {
  using Result = ChannelReport;
  static constexpr const char* kOp = "channel";
  uint64_t channel{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("channel", self.channel, false);
  }
};

struct Acknowledged {
  bool was_held{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("was_held", self.was_held, false);
  }
};

struct Acknowledge : Request {
  using Result = Acknowledged;
  static constexpr const char* kOp = "ack";
  std::string claim{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("claim", self.claim, false);
  }
};

struct Requeue : Request {
  using Result = Done;
  static constexpr const char* kOp = "requeue";
  std::string claim{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("claim", self.claim, false);
  }
};

struct GiveBack : Request {
  using Result = Done;
  static constexpr const char* kOp = "give_back";
  uint64_t channel{};
  std::string ref{};
  bool set_aside{false};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("channel", self.channel, false);
    visit("ref", self.ref, false);
    visit("set_aside", self.set_aside, self.set_aside == false);
  }
};

struct AwaitGroups : Request {
  using Result = Done;
  static constexpr const char* kOp = "groups";
  uint64_t channel{};
  uint64_t count{};
  std::optional<double> wait_s{0};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("channel", self.channel, false);
    visit("count", self.count, false);
    visit("wait_s", self.wait_s, self.wait_s == 0);
  }
};

struct Sent {
  std::optional<std::string> call{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("call", self.call, !self.call);
  }
};

struct Send : Request {
  using Result = Sent;
  static constexpr const char* kOp = "send";
  uint64_t channel{};
  std::string ref{};
  bool request{false};
  std::optional<double> wait_s{0};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("channel", self.channel, false);
    visit("ref", self.ref, false);
    visit("request", self.request, self.request == false);
    visit("wait_s", self.wait_s, self.wait_s == 0);
  }
};

struct Receive : Request {
  using Result = Opened;
  static constexpr const char* kOp = "receive";
  uint64_t channel{0};
  std::optional<std::string> call{};
  bool serve{false};
  bool keep{false};
  std::optional<double> wait_s{0};
  std::optional<uint64_t> piece_bytes{};
  std::string reason{"not_attached"};
  uint64_t correlation_id{0};
  bool marks{true};
  bool claim{false};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("channel", self.channel, self.channel == 0);
    visit("call", self.call, !self.call);
    visit("serve", self.serve, self.serve == false);
    visit("keep", self.keep, self.keep == false);
    visit("wait_s", self.wait_s, self.wait_s == 0);
    visit("piece_bytes", self.piece_bytes, !self.piece_bytes);
    visit("reason", self.reason, self.reason == "not_attached");
    visit("correlation_id", self.correlation_id, self.correlation_id == 0);
    visit("marks", self.marks, self.marks == true);
    visit("claim", self.claim, self.claim == false);
  }
};

struct Release : Request {
  using Result = Done;
  static constexpr const char* kOp = "release";
  std::string receipt{};
  bool take{false};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("receipt", self.receipt, false);
    visit("take", self.take, self.take == false);
  }
};

struct Answer : Request {
  using Result = Done;
  static constexpr const char* kOp = "reply";
  std::string call{};
  std::optional<std::string> ref{};
  std::optional<std::string> error{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
    visit("call", self.call, false);
    visit("ref", self.ref, !self.ref);
    visit("error", self.error, !self.error);
  }
};

struct ChannelListing {
  Encoded channels{};
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("channels", self.channels, false);
  }
};

struct ListChannels : Request {
  using Result = ChannelListing;
  static constexpr const char* kOp = "channels";
  template <typename Self, typename Visit>
  static void each_field(Self& self, Visit visit) {
    visit("op", kOp, false);
    Request::each_field(self, visit);
  }
};

}  // namespace bridge::wire
