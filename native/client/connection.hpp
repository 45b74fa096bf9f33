// One client's link to its worker: the choice of route, and handles and names on each.
#pragma once

#include <condition_variable>

#include "inline.hpp"
#include "post.hpp"

namespace bridge::client {

class Connection {
 public:
  Connection(const char* endpoint, const bridge_settings& settings);
  ~Connection() { shut_down(); }

  bool is_connected() const;
  void shut_down();

  std::unique_ptr<View> allocate(uint64_t size, const Deadline& deadline);
  std::unique_ptr<Ref> put(const Outgoing& value, bool transient, const Deadline& deadline);
  std::unique_ptr<Ref> lookup(const std::string& name, const char* newer_than, const Deadline&);
  void close(const std::string& id_or_name);

  // `check` sees the view before a take closes its handle, so that a failure loses nothing.
  std::unique_ptr<View> get(const std::string& id_or_name, bridge_kind kind, int flags,
                            const std::function<void(const View&)>& check = {});

  // For channels

  // Takes a step on the table.
  template <typename Step>
  auto run(Step step) {
    while (true) {
      transport.check_open();
      try {
        return step();
      } catch (const RingFull&) {
        transport.call({"ping"});
      } catch (const Detached& error) {
        throw transport.gone(error.what());
      }
    }
  }

  // Why this kind takes the inline route, or else empty.
  std::string obstacle(bridge_kind kind) const;
  std::string obstacle(const Opened& opened) const;
  void check_fallback(const std::string& reason) const;
  Trace start_trace(std::string reason = {}) const;
  std::string id_of(Ticket handle) const;
  Ticket handle_of(const std::string& id) const;  // zero for another arena's

  Transport transport;
  Inline pieces{transport, 0};
  std::shared_ptr<Attachment> attachment;  // these two are null unless it is attached
  std::unique_ptr<Post> post;

 private:
  void keep_lease(double interval_s);
  void check_size(uint64_t size) const;
  Region borrow(bridge_kind kind, uint64_t size, bool staging, const Deadline& deadline);
  std::unique_ptr<View> open(const std::string& id, bridge_kind kind, int flags,
                             const std::function<void(const View&)>& check);

  uint64_t max_bytes_;
  bool enabled_, dlpack_, arrow_, strict_, no_fallback_;
  std::string unattached_ = "not_attached", attach_error_ = "the worker is remote";
  std::mutex mutex_;
  std::condition_variable ending_;
  bool ended_ = false;
  std::thread lease_;
};

std::string hex(uint64_t number);  // 16 digits

}  // namespace bridge::client
