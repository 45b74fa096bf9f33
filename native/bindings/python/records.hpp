// Finds and decodes one record. `protocol/records.md` describes the chunks.
#pragma once

#include "tree_decoder.hpp"

namespace bridge::python {

// Any peer may have written them. Nothing here needs the GIL.
class RecordChunks {
 public:
  RecordChunks(std::vector<Region> chunks, const std::vector<uint64_t>& counts);

  uint64_t count() const { return firsts_.back(); }
  // The chunk that has a record, and its bytes there. Bad offsets make an empty record.
  std::pair<const Region*, std::string_view> find(uint64_t number) const;

 private:
  std::vector<Region> chunks_;
  std::vector<uint64_t> firsts_{0};  // each chunk's first record, and then the number of records
};

class RecordReader {
 public:
  // `decode(region)` is for the trees that the decoder cannot read alone.
  RecordReader(RecordChunks own, nb::handle_t<TreeDecoder> decoder,
               nb::typed<nb::callable, Any(Region)> decode)
      : chunks(std::move(own)), decoder_(nb::borrow(decoder)), decode_(std::move(decode)) {}

  Any item(int64_t position) const;
  Any decode(const Region& chunk, std::string_view tree) const;

  const RecordChunks chunks;

 private:
  nb::object decoder_, decode_;
};

}  // namespace bridge::python
