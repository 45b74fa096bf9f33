// Finds and decodes one item of a `bridge.Records`. `protocol/data.md` describes the chunks.
#include <algorithm>
#include <cstring>

#include "generated/limits.hpp"
#include "tree_decoder.hpp"

namespace bridge::python {
namespace {

class RecordReader {
 public:
  // `decode(region)` is for the items that the decoder cannot read alone.
  RecordReader(std::vector<Region> chunks, const std::vector<uint64_t>& counts,
               nb::handle_t<TreeDecoder> decoder, nb::typed<nb::callable, Any(Region)> decode)
      : chunks_(std::move(chunks)), decoder_(nb::borrow(decoder)), decode_(std::move(decode)) {
    if (counts.size() != chunks_.size()) throw std::invalid_argument("a chunk has no count");
    for (size_t i = 0; i < counts.size(); ++i) {
      if (counts[i] > chunks_[i].size / 8) throw std::invalid_argument("a chunk is too short");
      firsts_.push_back(firsts_.back() + counts[i]);
    }
  }

  Any item(int64_t position) const {
    const uint64_t number = static_cast<uint64_t>(position) + (position < 0 ? firsts_.back() : 0);
    if (number >= firsts_.back()) throw nb::index_error("Records index out of range");
    const auto after = std::upper_bound(firsts_.begin(), firsts_.end(), number);
    const Region& chunk = chunks_[static_cast<size_t>(after - firsts_.begin()) - 1];
    const auto end_of = [&](uint64_t own) {
      uint64_t end;
      std::memcpy(&end, chunk.data + chunk.size - 8 * (*after - own), sizeof end);
      return std::min(end, chunk.size);
    };
    const uint64_t end = end_of(number), before = number == after[-1] ? 0 : end_of(number - 1);
    const uint64_t start = (before + kRecordAlignment - 1) / kRecordAlignment * kRecordAlignment;
    // A peer's bad offsets make an empty item, which the decoder refuses.
    const std::vector<Region> item{start < end ? chunk.slice(start, end - start) : Region()};
    if (nb::object value = nb::inst_ptr<TreeDecoder>(decoder_)->decode(item, {})) return value;
    return call(decode_, nb::cast(item[0], nb::rv_policy::copy));
  }

 private:
  std::vector<Region> chunks_;
  std::vector<uint64_t> firsts_{0};  // each chunk's first item, and then the number of items
  nb::object decoder_, decode_;
};

}  // namespace

void bind_records(nb::module_& module) {
  nb::class_<RecordReader>(module, "RecordReader")
      .def(nb::init<std::vector<Region>, const std::vector<uint64_t>&, nb::handle_t<TreeDecoder>,
                    nb::typed<nb::callable, Any(Region)>>())
      .def("item", &RecordReader::item);
}

}  // namespace bridge::python
