// NEON with the dot product extension (Armv8.2).
#pragma once

constexpr int kLanes = 4;
constexpr int kPanelVectors = 4;
constexpr int kTileRows = 5;  // 20 sums, 4 weights and 5 inputs, in 32 registers
constexpr int kStreams = 1;

#include "../vector.h"

INLINE Floats fma(Floats a, Floats b, Floats c) {
  return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}

#include "../float_dots.h"

using Bf16Dot = WidenedBf16Dot;
using Int16Dot = WidenedInt16Dot;

struct Int8Dot : WideSums<Ints> {
  using Input = std::int8_t;
  static constexpr int kWeights = 4, kPasses = 1, kOffset = 0;
  static INLINE Bits unpack(Bits lane, int) { return lane; }
  static INLINE Sum add(Sum sum, Bits weights, Bits inputs) {
    return Sum(vdotq_s32(int32x4_t(sum), int8x16_t(weights), int8x16_t(inputs)));
  }
  static INLINE std::uint32_t start(const Input*, Index) { return 0; }
};

template <int kBits>
using CodeDot = Int8Dot;
