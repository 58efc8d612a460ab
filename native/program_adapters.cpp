// A program's low-rank adapters. All rows go through a layer's own weights together, whatever their
// format. Each row's adapter adds its share as the row is prepared, so no barrier is added.
#include <algorithm>

#include "program.h"

namespace inferry {

constexpr Index kMostAdapters = 1024;

LowRank Program::pack_low_rank(const Update& update) {
  LowRank layer{nullptr, width_ == Width::fp32, update.down.rows};
  const Index groups = ceil_div(layer.rank, kRanks), paired = layer.is_exact ? 1 : 2;
  std::vector<float> packed;
  for (const Source* matrix : {&update.down, &update.up}) {
    const Index start = packed.size(), blocks = ceil_div(matrix->columns, kRankColumns);
    packed.resize(start + groups * blocks * kRanks * kRankColumns);
    std::vector<float> row(matrix->columns);
    for (Index rank = 0; rank < layer.rank; ++rank) {
      kernels_.read_row(*matrix, rank, row.data());
      const Index group = rank / kRanks, own = rank % kRanks;
      for (Index column = 0; column < matrix->columns; ++column) {
        const Index across = column / kRankColumns;
        const Index block =
            matrix == &update.up ? across * groups + group : group * blocks + across;
        const Index lane = own / paired * kRankColumns + column % kRankColumns;
        packed[start + block * kRanks * kRankColumns + lane * paired + own % paired] = row[column];
      }
    }
  }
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
  struct Part {
    Index first, width;
    LowRank layer;
  };
  std::vector<std::vector<Part>> by_adapter;
  for (const Update& update : updates) {
    const auto& [adapter, first, down, up] = update;
    require(adapter >= 1 && adapter <= kMostAdapters, "adapters are numbered from 1 to 1024");
    require(down.rows >= 1 && down.rows <= kMostRank && up.rows == down.rows,
            "an adapter's rank is 1 to 1024");
    require(down.columns == input.width && first >= 0 && up.columns <= outputs - first,
            "an adapter and its layer differ in width");
    by_adapter.resize(std::max<Index>(by_adapter.size(), adapter + 1));
    by_adapter[adapter].push_back({first, up.columns, pack_low_rank(update)});
  }
  addend_rows_.width = std::max(addend_rows_.width, outputs);
  addends_.resize(limits_.step_tokens);
  add_by_row([=](Index row) {
    const std::size_t adapter = row_adapters_[row];
    const bool has_parts = adapter < by_adapter.size() && !by_adapter[adapter].empty();
    addends_[row] = has_parts ? row_of(addend_rows_, row) : nullptr;
    // The first row of a task that has an adapter does the work of the next that have it too.
    const auto is_joined = [&](Index other) {
      return other % kRowsPerTask && other < rows_ &&
             row_adapters_[other] == row_adapters_[other - 1];
    };
    if (!has_parts || is_joined(row)) return;
    Index count = 1, covered = 0;
    while (is_joined(row + count)) ++count;
    for (const Part& part : by_adapter[adapter]) covered += part.width;
    for (Index i = 0; covered < outputs && i < count; ++i) {
      std::fill_n(row_of(addend_rows_, row + i), outputs, 0.f);
    }
    for (const auto& [first, width, layer] : by_adapter[adapter]) {
      kernels_.low_rank(layer, {row_of(input, row), input.stride, input.width}, count,
                        {row_of(addend_rows_, row) + first, addend_rows_.stride, width});
    }
  });
}

}  // namespace inferry
