// Transforms that spread an outlier over its neighbours, so that all can be rounded to few bits.
// Doing one to both sides of a dot product multiplies that by kBlock, and changes nothing else.
// Doing one twice multiplies the values by kBlock.
#pragma once

template <int kDistance = 1>
INLINE void hadamard(Floats (&block)[kBlock / kLanes]) {
  if constexpr (kDistance < kLanes) {
    const Floats sign = (lane_numbers() & kDistance) == 0 ? splat(1) : splat(-1);
    for (Floats& x : block) x = fma(x, sign, exchange<kDistance>(x));
  } else {
    constexpr int kApart = kDistance / kLanes;
    UNROLL for (int i = 0; i < kBlock / kLanes; ++i) {
      if (i & kApart) continue;
      const Floats a = block[i], b = block[i + kApart];
      block[i] = a + b, block[i + kApart] = a - b;
    }
  }
  if constexpr (2 * kDistance < kBlock) hadamard<2 * kDistance>(block);
}

// Transforms read(0) to read(count), block by block, into `values`. Returns the largest magnitude.
struct WithinBlocks {
  template <class Read>
  static INLINE float transform(Read read, Index count, float* values) {
    Floats largest{};
    for (Index i = 0; i < count; i += kBlock) {
      Floats block[kBlock / kLanes];
      UNROLL for (int v = 0; v < kBlock / kLanes; ++v) block[v] = read(i + v * kLanes);
      hadamard(block);
      UNROLL for (int v = 0; v < kBlock / kLanes; ++v) {
        store(values + i + v * kLanes, block[v]);
        largest = max(largest, abs(block[v]));
      }
    }
    return max_of(largest);
  }
};

// The same for one group, whose blocks are then mixed too. All its values come out as from one
// normal distribution, which a single scale suits.
struct WithinGroup {
  template <class Read>
  static INLINE float transform(Read read, Index count, float* values) {
    const float largest = WithinBlocks::transform(read, count, values);
    switch (count / kBlock) {
      case 1: return largest;
      case 2: return mix<2>(values);
      case 3: return mix<3>(values);
      default: return mix<4>(values);
    }
  }

 private:
  // A reflection. For two blocks and for four, it is a Hadamard matrix.
  template <int kBlocks>
  static INLINE float mix(float* values) {
    Floats largest{};
    for (Index i = 0; i < kBlock; i += kLanes) {
      Floats x[kBlocks], sum{};
      UNROLL for (int b = 0; b < kBlocks; ++b) sum += x[b] = load(values + b * kBlock + i);
      UNROLL for (int b = 0; b < kBlocks; ++b) {
        const Floats y = kBlocks == 2 ? (b ? x[0] - x[1] : sum) * 0.707106781f
                                      : fma(sum, splat(-2.f / kBlocks), x[b]);
        store(values + b * kBlock + i, y);
        largest = max(largest, abs(y));
      }
    }
    return max_of(largest);
  }
};
