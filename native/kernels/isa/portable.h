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
using Int16Dot = WidenedInt16Dot;

// Multiplies bytes as floats. That is exact: the sum of a group stays below 2^24.
struct Int8Dot : WideSums<Floats> {
  using Input = float;
  static constexpr int kWeights = 4, kPasses = 4, kOffset = 0;
  static INLINE Bits unpack(Bits lane, int pass) {
    return Bits(to_floats(Ints(lane << (24 - 8 * pass)) >> 24));
  }
  static INLINE Sum add(Sum sum, Bits weights, Bits inputs) {
    return Fp32Dot::add(sum, weights, inputs);
  }
  static INLINE std::uint32_t start(const Input*, Index) { return 0; }
};

template <int kBits>
using CodeDot = Int8Dot;
