// Whatever the compiler makes of 128-bit vectors.
#pragma once

constexpr int kLanes = 4;
constexpr int kPanelVectors = 2;
constexpr int kTileRows = 4;
constexpr int kStreams = 1;

#include "../vector.h"

INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

#include "../float_dots.h"

using Bf16Dot = WidenedBf16Dot;

// Multiplies bytes as floats. That is exact: the sum of a group stays below 2^24.
struct Int8Dot : Fp32Dot {
  static constexpr int kWeights = 4, kPasses = 4, kOffset = 0, kShifts[] = {0, 8, 16, 24};
  static INLINE Bits unpack(Bits lane, int pass) {
    return Bits(to_floats(Ints(lane << (24 - 8 * pass)) >> 24));
  }
};
