// The hash index of a `bridge.RecordMap`. `protocol/records.md` describes it.
#include <cstring>

#include "record_keys.hpp"
#include "records.hpp"
#include "siphash.hpp"

namespace bridge::python {
namespace {

constexpr uint64_t kSecretWords = 2;
constexpr uint64_t kPositionMask = (uint64_t{1} << 40) - 1;  // the rest of a slot is of the hash

using KeySize = uint32_t;

// What follows the value in a record, or nothing if a map cannot have that key.
std::optional<nb::bytes> key_suffix(nb::handle key) {
  std::string bytes;
  if (!write_key(key, KeyUse::kStoring, bytes) || bytes.size() > UINT32_MAX) return std::nullopt;
  const auto size = static_cast<KeySize>(bytes.size());
  bytes.append(reinterpret_cast<const char*>(&size), sizeof size);
  return bytes_of(bytes);
}

struct MapEntry {
  const Region* chunk;
  std::string_view value, key;
};

MapEntry entry_in(const RecordChunks& chunks, uint64_t number) {
  auto [chunk, record] = chunks.find(number);
  KeySize key_size;
  if (record.size() < sizeof key_size) throw std::invalid_argument("a record has no key");
  record.remove_suffix(sizeof key_size);
  std::memcpy(&key_size, record.data() + record.size(), sizeof key_size);
  if (key_size > record.size()) throw std::invalid_argument("a key passes its record's start");
  const size_t value_size = record.size() - key_size;
  return {chunk, record.substr(0, value_size), record.substr(value_size)};
}

// A region as 64-bit numbers, which a peer need not have aligned.
class Words {
 public:
  explicit Words(Region region) : region_(std::move(region)) {}

  uint64_t size() const { return region_.size / 8; }
  uint64_t get(uint64_t at) const {
    uint64_t word;
    std::memcpy(&word, place(at), sizeof word);
    return word;
  }
  void set(uint64_t at, uint64_t word) const {
    if (!region_.writable) throw std::invalid_argument("the index is read-only");
    std::memcpy(place(at), &word, sizeof word);
  }

 private:
  std::byte* place(uint64_t at) const {
    if (at >= size()) throw std::invalid_argument("an index is too short");
    return region_.data + 8 * at;
  }

  Region region_;
};

// An entry's position is its place in the map's order. Nothing here needs the GIL.
class KeyIndex {
 public:
  // With no `order`, each position is the number of its record.
  KeyIndex(RecordChunks chunks, const Region& table, const std::optional<Region>& order)
      : chunks_(std::move(chunks)), table_(table), secret_{table_.get(0), table_.get(1)} {
    if (order) order_.emplace(*order);
  }

  uint64_t size() const { return order_ ? order_->size() : chunks_.count(); }

  MapEntry at(uint64_t position) const {
    return entry_in(chunks_, order_ ? order_->get(position) : position);
  }

  std::optional<uint64_t> position_of(std::string_view key) const { return probe(key).position; }

  std::optional<MapEntry> find(std::string_view key) const {
    const Probe found = probe(key);
    return found.position ? std::optional(at(*found.position)) : std::nullopt;
  }

  // Fills the empty slots, and gives the number of keys. Nothing if one repeats with no `order`.
  std::optional<uint64_t> fill() const {
    uint64_t keys = 0;
    for (uint64_t number = 0; number < chunks_.count(); ++number) {
      const Probe found = probe(entry_in(chunks_, number).key);
      if (found.position && !order_) return std::nullopt;
      const uint64_t position = found.position ? *found.position : keys++;
      table_.set(found.slot, found.tag | (position + 1));
      if (order_) order_->set(position, number);
    }
    return keys;
  }

 private:
  struct Probe {
    uint64_t slot;  // that has the key, or else would take it
    uint64_t tag;
    std::optional<uint64_t> position;
  };

  Probe probe(std::string_view key) const {
    const uint64_t hash = SipHash::of(secret_, key);
    const uint64_t tag = hash & ~kPositionMask;
    const uint64_t slots = table_.size() - kSecretWords;
    for (uint64_t step = 0; step < slots; ++step) {
      const uint64_t slot = kSecretWords + ((hash & kPositionMask) + step) % slots;
      const uint64_t word = table_.get(slot);
      if (word == 0) return {slot, tag, std::nullopt};
      const uint64_t position = (word & kPositionMask) - 1;
      if ((word & ~kPositionMask) == tag && at(position).key == key) return {slot, tag, position};
    }
    throw std::invalid_argument("an index has no empty slot");
  }

  RecordChunks chunks_;
  Words table_;
  SipHash::Secret secret_;
  std::optional<Words> order_;
};

class RecordMapReader {
 public:
  RecordMapReader(const RecordReader& records, const Region& table,
                  const std::optional<Region>& order)
      : records_(records), index_(records.chunks, table, order) {}

  uint64_t size() const { return index_.size(); }
  bool has(nb::handle key) const { return find(key).has_value(); }

  Any get(nb::handle key, nb::handle otherwise) const {
    const std::optional<MapEntry> entry = find(key);
    return entry ? value_of(*entry) : Any(nb::borrow(otherwise));
  }

  std::optional<uint64_t> position_of(nb::handle key) const {
    std::string bytes;
    if (!write_key(key, KeyUse::kLookingUp, bytes)) return std::nullopt;
    return checking([&] { return index_.position_of(bytes); });
  }

  Any key_at(uint64_t position) const {
    return checking([&] { return read_key(index_.at(position).key); });
  }

  Any value_at(uint64_t position) const {
    return value_of(checking([&] { return index_.at(position); }));
  }

 private:
  std::optional<MapEntry> find(nb::handle key) const {
    std::string bytes;
    if (!write_key(key, KeyUse::kLookingUp, bytes)) return std::nullopt;
    return checking([&] { return index_.find(bytes); });
  }

  Any value_of(const MapEntry& entry) const { return records_.decode(*entry.chunk, entry.value); }

  RecordReader records_;
  KeyIndex index_;
};

}  // namespace

void bind_record_map(nb::module_& module) {
  module.def("key_suffix", &key_suffix, "key"_a.none());
  module.def(
      "fill_key_index",
      [](const RecordChunks& chunks, const Region& table, const std::optional<Region>& order) {
        return KeyIndex(chunks, table, order).fill();
      },
      "chunks"_a, "table"_a, "order"_a.none(), WithoutGil());
  nb::class_<RecordMapReader>(module, "RecordMapReader")
      .def(nb::init<const RecordReader&, const Region&, const std::optional<Region>&>(),
           "records"_a, "table"_a, "order"_a.none())
      .def_prop_ro("size", &RecordMapReader::size)
      .def("has", &RecordMapReader::has, nb::arg().none())
      .def("get", &RecordMapReader::get, nb::arg().none(), nb::arg().none())
      .def("position_of", &RecordMapReader::position_of, nb::arg().none())
      .def("key_at", &RecordMapReader::key_at)
      .def("value_at", &RecordMapReader::value_at);
}

}  // namespace bridge::python
