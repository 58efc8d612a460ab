// An adapter's two thin products. A few rows at a time share the work of widening its weights.
#pragma once

template <bool kExact>
struct RankBlocks {
  static constexpr Index kBytes = kRanks * kRankColumns * (kExact ? 4 : 2), kAheadBytes = 4096;
  const Byte* block;

  // Of one rank, from one of the block's columns on.
  INLINE Floats weights(int rank, Index column) const {
    const Bits lanes = load<Bits>(block + 4 * (rank / (kExact ? 1 : 2) * kRankColumns + column));
    return Floats(kExact ? lanes : rank % 2 ? lanes & 0xffff0000 : lanes << 16);
  }
  INLINE void next() {
    UNROLL for (Index i = 0; i < kBytes; i += kLineBytes)
        __builtin_prefetch(block + kAheadBytes + i);
    block += kBytes;
  }
};

template <bool kExact, int kRows>
NOINLINE void low_rank_rows(const LowRank& layer, const Rows in, const Rows out) {
  RankBlocks<kExact> blocks{layer.weights};
  const Index ranks = layer.rank;
  float inner[kMostRank][kRows];
  for (Index rank = 0; rank < ranks; rank += kRanks) {
    Floats sums[kRanks][kRows] = {};
    const auto add = [&](Index column, auto read) {
      UNROLL for (Index i = 0; i < kRankColumns; i += kLanes) {
        UNROLL for (int row = 0; row < kRows; ++row) {
          const Floats x = read(in.data + row * in.stride + column + i, in.width - column - i);
          UNROLL for (int r = 0; r < kRanks; ++r) {
            sums[r][row] = fma(blocks.weights(r, i), x, sums[r][row]);
          }
        }
      }
      blocks.next();
    };
    Index column = 0;
    for (; column + kRankColumns <= in.width; column += kRankColumns) {
      add(column, [](const float* from, Index) { return load(from); });
    }
    if (column < in.width) {
      add(column, [](const float* from, Index left) { return load_some(from, left); });
    }
    UNROLL for (int r = 0; r < kRanks; ++r) {
      UNROLL for (int row = 0; row < kRows; ++row) inner[rank + r][row] = sum_of(sums[r][row]);
    }
  }
  for (Index column = 0; column < out.width; column += kRankColumns) {
    Floats sums[kRankColumns / kLanes][kRows] = {};
    for (Index rank = 0; rank < ranks; rank += kRanks, blocks.next()) {
      UNROLL for (int v = 0; v < kRankColumns / kLanes; ++v) {
        UNROLL for (int r = 0; r < kRanks; ++r) {
          const Floats weights = blocks.weights(r, v * kLanes);
          UNROLL for (int row = 0; row < kRows; ++row) {
            sums[v][row] = fma(weights, splat(inner[rank + r][row]), sums[v][row]);
          }
        }
      }
    }
    UNROLL for (int v = 0; v < kRankColumns / kLanes; ++v) {
      const Index first = column + v * kLanes;
      UNROLL for (int row = 0; row < kRows; ++row) {
        store_some(out.data + row * out.stride + first, out.width - first, sums[v][row]);
      }
    }
  }
}

void low_rank(const LowRank& layer, Rows in, Index count, Rows out) {
  constexpr int kMostRows = kLanes == 8 ? 2 : 4;  // AVX2 has half as many registers
  for (; count > 0; count -= kMostRows) {
    with_height<kMostRows>(min<Index>(count, kMostRows), [&](auto height) {
      if (layer.is_exact) low_rank_rows<true, height>(layer, in, out);
      else low_rank_rows<false, height>(layer, in, out);
    });
    in.data += kMostRows * in.stride, out.data += kMostRows * out.stride;
  }
}
