// Erlang terms and resources, to and from the C client's types.
#pragma once

#include <bridge.h>
#include <erl_nif.h>

#include <condition_variable>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace nif {

using Term = ERL_NIF_TERM;

// Becomes `{:error, code, message, reason}`.
struct Failure {
  bridge_status status;
  std::string message, reason;
};

inline void check(bridge_status status) {
  if (status) throw Failure{status, bridge_error_message(), bridge_error_reason()};
}

inline void require(bool condition, const char* message) {
  if (!condition) throw Failure{BRIDGE_BAD_REQUEST, message, {}};
}

// The VM collects resources on its ordinary schedulers, and freeing one may take a request.
class Reaper {
 public:
  static void drop(std::shared_ptr<void> owned) {
    static Reaper* const self = new Reaper;
    const std::lock_guard lock(self->mutex_);
    self->queue_.push_back(std::move(owned));
    self->filled_.notify_one();
  }

 private:
  Reaper() {
    std::thread([this] {
      while (true) {
        std::deque<std::shared_ptr<void>> batch;  // freed after the lock
        std::unique_lock lock(mutex_);
        filled_.wait(lock, [&] { return !queue_.empty(); });
        batch.swap(queue_);
      }
    }).detach();
  }

  std::mutex mutex_;
  std::condition_variable filled_;
  std::deque<std::shared_ptr<void>> queue_;
};

// It may be emptied while other processes use it: the last of them then frees what it held.
template <typename T>
struct Resource {
  static inline ErlNifResourceType* type;
  std::shared_ptr<T> owned;
  std::mutex in_use;  // for the types that serve one thread at a time

  static Resource* make(T* pointer, void (*free)(T*)) {
    return new (enif_alloc_resource(type, sizeof(Resource))) Resource{{pointer, free}, {}};
  }

  std::shared_ptr<T> get() {
    auto held = std::atomic_load(&owned);
    if (!held) throw Failure{BRIDGE_CHANNEL_CLOSED, "it was closed", "closed"};
    return held;
  }

  std::shared_ptr<T> take() { return std::atomic_exchange(&owned, std::shared_ptr<T>()); }

  static void destroy(ErlNifEnv*, void* object) {
    auto* self = static_cast<Resource*>(object);
    if (!std::is_same_v<T, bridge_view> && self->owned) Reaper::drop(self->take());
    self->~Resource();
  }
};

struct Env {
  ErlNifEnv* raw;

  Term atom(const char* name) const { return enif_make_atom(raw, name); }
  bool is(Term term, const char* name) const { return enif_is_identical(term, atom(name)); }

  template <typename... Terms>
  Term tuple(Terms... terms) const {
    return enif_make_tuple(raw, sizeof...(terms), terms...);
  }

  Term binary(const void* data, size_t size) const {
    ErlNifBinary made;
    if (!enif_alloc_binary(size, &made)) throw std::bad_alloc();
    if (size) std::memcpy(made.data, data, size);
    return enif_make_binary(raw, &made);
  }
  Term binary(const std::string& text) const { return binary(text.data(), text.size()); }

  template <typename T>
  Term term_of(Resource<T>* resource) const {
    const Term term = enif_make_resource(raw, resource);
    enif_release_resource(resource);
    return term;
  }

  template <typename T>
  Resource<T>& resource(Term term) const {
    void* object;
    require(enif_get_resource(raw, term, Resource<T>::type, &object), "not one of Bridge's own");
    return *static_cast<Resource<T>*>(object);
  }

  bridge_bytes bytes(Term term) const {
    ErlNifBinary found;
    require(enif_inspect_binary(raw, term, &found), "expected a binary");
    return {found.data, found.size};
  }

  // NULL for nil. It lasts as long as the call.
  const char* text(Term term) const {
    if (is(term, "nil")) return nullptr;
    const auto [data, size] = bytes(term);
    require(!std::memchr(data, 0, size), "a name or label cannot contain a zero byte");
    Term unused;
    auto* copy = reinterpret_cast<char*>(enif_make_new_binary(raw, size + 1, &unused));
    std::memcpy(copy, data, size);
    copy[size] = 0;
    return copy;
  }

  int64_t integer(Term term) const {
    ErlNifSInt64 value;
    require(enif_get_int64(raw, term, &value), "expected an integer of up to 64 bits");
    return value;
  }

  double seconds(Term milliseconds) const {
    return static_cast<double>(integer(milliseconds)) / 1e3;
  }

  template <typename T>
  std::vector<T> list(Term term, T (Env::*each)(Term) const) const {
    require(enif_is_list(raw, term), "expected a list");
    std::vector<T> values;
    values.reserve(1);  // so that an empty one has an address
    for (Term head; enif_get_list_cell(raw, term, &head, &term);)
      values.push_back((this->*each)(head));
    return values;
  }

  bridge_kind kind(Term term) const {
    return is(term, "dlpack")  ? BRIDGE_DLPACK
           : is(term, "arrow") ? BRIDGE_ARROW
           : is(term, "tree")  ? BRIDGE_TREE
                               : BRIDGE_ANY;
  }
};

// From `{kind, binaries, dtype, shape, form, owner, name, metadata, ttl_ms}`.
struct Value : bridge_value {
  Value(Env env, Term term) : bridge_value{} {
    const Term* field;
    int count;
    require(enif_get_tuple(env.raw, term, &count, &field) && count == 10, "expected a value");
    kind = env.kind(field[0]);
    binaries = env.list(field[1], &Env::bytes);
    parts = binaries.data(), part_count = binaries.size();
    dtype = env.text(field[2]);
    if (!env.is(field[3], "nil")) {
      extents = env.list(field[3], &Env::integer);
      shape = extents.data(), ndim = static_cast<int32_t>(extents.size());
    }
    form = env.text(field[4]), owner = env.text(field[5]), name = env.text(field[6]);
    metadata = env.bytes(field[7]);
    ttl_s = env.seconds(field[8]), framework = env.text(field[9]);
  }

  std::vector<bridge_bytes> binaries;
  std::vector<int64_t> extents;
};

}  // namespace nif
