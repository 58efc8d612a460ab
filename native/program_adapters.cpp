// A program's low-rank adapters. All rows go through a layer's own weights together, whatever their
// format. Each row's adapter adds its share as the row is prepared, so no barrier is added.
#include <algorithm>

#include "program.h"

namespace inferry {

constexpr Index kMostAdapters = 1024, kMostRank = 1024;

LowRank Program::pack_low_rank(const Update& update) {
  const Index rank = update.down.rows;
  std::vector<float> packed, row;
  for (Index first = 0; first < rank; first += kRanks) {
    for (const Source* matrix : {&update.down, &update.up}) {
      const Index start = packed.size();
      row.assign(round_up(matrix->columns, kRankColumns), 0);
      packed.resize(start + kRanks * row.size());
      for (Index r = 0; r < std::min(kRanks, rank - first); ++r) {
        kernels_.read_row(*matrix, first + r, row.data());
        for (Index i = 0; i < Index(row.size()); i += kRankColumns) {
          std::copy_n(&row[i], kRankColumns, &packed[start + i * kRanks + r * kRankColumns]);
        }
      }
    }
  }
  LowRank layer{nullptr, width_ == Width::fp32, rank, update.down.columns, update.up.columns};
  if (layer.is_exact) {
    layer.weights = reinterpret_cast<const Byte*>(keep(packed));
  } else {
    std::uint16_t* rounded = weights_->allocate<std::uint16_t>(packed.size());
    kernels_.round_to_bfloat16(packed.data(), packed.size(), rounded);
    layer.weights = reinterpret_cast<const Byte*>(rounded);
  }
  return layer;
}

void Program::add_updates(const Rows& input, Index outputs, const std::vector<Update>& updates) {
  require_unfinished();
  std::vector<std::vector<std::pair<Index, LowRank>>> by_adapter;
  for (const Update& update : updates) {
    const auto& [adapter, first, down, up] = update;
    require(adapter >= 1 && adapter <= kMostAdapters, "adapters are numbered from 1 to 1024");
    require(down.rows >= 1 && down.rows <= kMostRank && up.rows == down.rows,
            "an adapter's rank is 1 to 1024");
    require(down.columns == input.width && first >= 0 && up.columns <= outputs - first,
            "an adapter and its layer differ in width");
    by_adapter.resize(std::max<Index>(by_adapter.size(), adapter + 1));
    by_adapter[adapter].emplace_back(first, pack_low_rank(update));
  }
  addend_rows_.width = std::max(addend_rows_.width, outputs);
  addends_.resize(limits_.step_tokens);
  add_by_row([=](Index row) {
    const std::size_t adapter = row_adapters_[row];
    addends_[row] = nullptr;
    if (adapter >= by_adapter.size() || by_adapter[adapter].empty()) return;
    float* sum = row_of(addend_rows_, row);
    std::fill_n(sum, outputs, 0.f);
    for (const auto& [first, layer] : by_adapter[adapter]) {
      kernels_.add_low_rank(layer, row_of(input, row), sum + first);
    }
    addends_[row] = sum;
  });
}

}  // namespace inferry
