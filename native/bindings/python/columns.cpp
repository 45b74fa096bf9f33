// The two passes over a frame's columns. Threads share out all of the columns at once, since one
// column is too little work to wake them for.
#include <algorithm>
#include <atomic>

#include "copy/thread_pool.hpp"
#include "numpy.hpp"

namespace bridge::python {
namespace {

constexpr uint64_t kPieceBytes = 1 << 20;

// Calls `work(column, start, size, method)` for each piece of each column.
template <typename Work>
void for_pieces(const std::vector<Strided>& columns, Work work) {
  std::vector<std::pair<size_t, uint64_t>> pieces;
  uint64_t total = 0;
  for (size_t i = 0; i < columns.size(); total += columns[i++].view.size()) {
    for (uint64_t at = 0; at < columns[i].view.size(); at += kPieceBytes)
      pieces.emplace_back(i, at);
  }
  const CopyMethod method = CopyMethod::choose(total, false);
  std::atomic<size_t> next{0};
  std::optional<GilReleased> released;
  if (total > kCopyWithGilBytes) released.emplace();
  run_with_helpers(method.threads - 1, [&] {
    for (size_t n; (n = next++) < pieces.size();) {
      const auto [i, at] = pieces[n];
      work(i, at, std::min(kPieceBytes, columns[i].view.size() - at), method);
    }
  });
}

// Copies tensor data: each column to its offset.
void copy_columns(const std::vector<Strided>& columns, const std::vector<uint64_t>& offsets,
                  const Region& block) {
  if (!block.writable) throw std::invalid_argument("the block is read-only");
  for (size_t i = 0; i < columns.size(); ++i) block.slice(offsets.at(i), columns[i].view.size());
  for_pieces(columns, [&](size_t i, uint64_t at, uint64_t size, CopyMethod method) {
    columns[i].view.copy_to(block.data + offsets[i] + at, at, size, false, {1, method.streaming});
  });
}

template <typename Real>
bool is_finite(const std::byte* data, uint64_t size) {
  constexpr size_t kLanes = 64 / sizeof(Real);  // so that the compiler makes vectors of them
  const auto* const values = reinterpret_cast<const Real*>(data);
  const uint64_t count = size / sizeof(Real), whole = count / kLanes * kLanes;
  Real sums[kLanes] = {};
  for (uint64_t i = 0; i < whole; i += kLanes) {
    for (size_t lane = 0; lane < kLanes; ++lane) sums[lane] += values[i + lane] * 0;
  }
  for (uint64_t i = whole; i < count; ++i) sums[0] += values[i] * 0;
  return std::all_of(sums, sums + kLanes, [](Real sum) { return sum == 0; });
}

// For each column of float32 or float64, whether it has neither a NaN nor an infinity.
std::vector<bool> are_finite(const std::vector<Strided>& columns, uint64_t item_bytes) {
  for (const Strided& column : columns) {
    const bool is_aligned = reinterpret_cast<uintptr_t>(column.view.lowest()) % item_bytes == 0;
    if (column.view.span() != column.view.size() || !is_aligned)
      throw std::invalid_argument("a column is not dense and aligned");
  }
  const auto check = item_bytes == 4 ? is_finite<float> : is_finite<double>;
  std::vector<std::atomic<bool>> has_other(columns.size());
  for_pieces(columns, [&](size_t i, uint64_t at, uint64_t size, CopyMethod) {
    if (!has_other[i] && !check(columns[i].view.lowest() + at, size)) has_other[i] = true;
  });
  std::vector<bool> found;
  for (const auto& flag : has_other) found.push_back(!flag);
  return found;
}

}  // namespace

void bind_columns(nb::module_& module) {
  module.def("copy_columns", &copy_columns);
  module.def("are_finite", &are_finite);
}

}  // namespace bridge::python
