#include "records.hpp"

#include <algorithm>
#include <cstring>

#include "generated/limits.hpp"

namespace bridge::python {

RecordChunks::RecordChunks(std::vector<Region> chunks, const std::vector<uint64_t>& counts)
    : chunks_(std::move(chunks)) {
  if (counts.size() != chunks_.size()) throw std::invalid_argument("a chunk has no count");
  for (size_t i = 0; i < counts.size(); ++i) {
    if (counts[i] > chunks_[i].size / 8) throw std::invalid_argument("a chunk is too short");
    firsts_.push_back(firsts_.back() + counts[i]);
  }
}

std::pair<const Region*, std::string_view> RecordChunks::find(uint64_t number) const {
  if (number >= count()) throw std::invalid_argument("a record is missing");
  const auto after = std::upper_bound(firsts_.begin(), firsts_.end(), number);
  const Region& chunk = chunks_[static_cast<size_t>(after - firsts_.begin()) - 1];
  const auto end_of = [&](uint64_t own) {
    uint64_t end;
    std::memcpy(&end, chunk.data + chunk.size - 8 * (*after - own), sizeof end);
    return std::min(end, chunk.size);
  };
  const uint64_t end = end_of(number);
  const uint64_t before = number == after[-1] ? 0 : end_of(number - 1);
  const uint64_t aligned = (before + kRecordAlignment - 1) / kRecordAlignment * kRecordAlignment;
  const uint64_t start = std::min(aligned, end);
  return {&chunk, {reinterpret_cast<const char*>(chunk.data + start), end - start}};
}

Any RecordReader::item(int64_t position) const {
  const uint64_t number = static_cast<uint64_t>(position) + (position < 0 ? chunks.count() : 0);
  if (number >= chunks.count()) throw nb::index_error("Records index out of range");
  const auto [chunk, record] = chunks.find(number);
  return decode(*chunk, record);
}

Any RecordReader::decode(const Region& chunk, std::string_view tree) const {
  const auto start = reinterpret_cast<const std::byte*>(tree.data()) - chunk.data;
  const std::vector<Region> buffers{chunk.slice(static_cast<uint64_t>(start), tree.size())};
  if (nb::object value = nb::inst_ptr<TreeDecoder>(decoder_)->decode(buffers, {})) return value;
  return call(decode_, nb::cast(buffers[0], nb::rv_policy::copy));
}

void bind_records(nb::module_& module) {
  nb::class_<RecordChunks>(module, "RecordChunks")
      .def(nb::init<std::vector<Region>, const std::vector<uint64_t>&>());
  nb::class_<RecordReader>(module, "RecordReader")
      .def(
          nb::init<RecordChunks, nb::handle_t<TreeDecoder>, nb::typed<nb::callable, Any(Region)>>())
      .def("item", &RecordReader::item);
}

}  // namespace bridge::python
