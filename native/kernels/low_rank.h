// An adapter's two thin products, for one row.
#pragma once

template <Dtype kDtype>
INLINE void add_low_rank_of(const LowRank& layer, const float* in, float* sum) {
  constexpr Index kRowBytes = kRankColumns * size_of(kDtype), kBlockBytes = kRanks * kRowBytes;
  constexpr Index kAheadBytes = 4096;
  const Byte* block = layer.weights;
  // Calls body(column, weights), where weights(r) are those of one rank from that column on.
  const auto for_each_vector = [&](Index columns, auto body) {
    for (Index first = 0; first < columns; first += kRankColumns, block += kBlockBytes) {
      UNROLL for (Index i = 0; i < kBlockBytes; i += kLineBytes) {
        __builtin_prefetch(block + kAheadBytes + i);
      }
      UNROLL for (Index i = 0; i < kRankColumns; i += kLanes) {
        const Byte* own = block + i * size_of(kDtype);
        body(first + i, [&](int r) { return load_as_floats(kDtype, own + r * kRowBytes); });
      }
    }
  };
  for (Index rank = 0; rank < layer.rank; rank += kRanks) {
    Floats inner[kRanks] = {};
    for_each_vector(layer.inputs, [&](Index i, auto weights) {
      const Floats x = load_some(in + i, layer.inputs - i);
      UNROLL for (int r = 0; r < kRanks; ++r) inner[r] = fma(weights(r), x, inner[r]);
    });
    UNROLL for (int r = 0; r < kRanks; ++r) inner[r] = splat(sum_of(inner[r]));
    for_each_vector(layer.outputs, [&](Index i, auto weights) {
      Floats y = load_some(sum + i, layer.outputs - i);
      UNROLL for (int r = 0; r < kRanks; ++r) y = fma(weights(r), inner[r], y);
      store_some(sum + i, layer.outputs - i, y);
    });
  }
}

void add_low_rank(const LowRank& layer, const float* in, float* sum) {
  if (layer.is_exact) add_low_rank_of<Dtype::float32>(layer, in, sum);
  else add_low_rank_of<Dtype::bfloat16>(layer, in, sum);
}
