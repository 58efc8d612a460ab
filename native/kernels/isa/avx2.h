// AVX2 with FMA.
#pragma once

constexpr int kLanes = 8;
constexpr int kPanelVectors = 2;
constexpr int kTileRows = 5;  // 10 sums, 2 weights, an input and a product, in 16 registers

#include "../vector.h"

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

#include "../float_dots.h"

using Bf16Dot = WidenedBf16Dot;

// The byte multiply of AVX2 saturates, so the weights are widened to 16 bits: the even bytes of
// each lane, then the odd ones. The widening is shared by all the rows of a tile.
struct Int8Dot {
  using Input = std::int16_t;
  using Sum = Ints;
  static constexpr int kWeights = 4, kPasses = 2, kOffset = 0, kShifts[] = {0, 16, 8, 24};
  static INLINE Bits unpack(Bits lane, int pass) {
    return Bits(_mm256_srai_epi16(__m256i(pass == 0 ? lane << 8 : lane), 8));
  }
  static INLINE Sum add(Sum sum, Bits weights, Bits inputs) {
    return sum + Ints(_mm256_madd_epi16(__m256i(weights), __m256i(inputs)));
  }
};
