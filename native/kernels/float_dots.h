// The dots that need only a fused multiply-add.
#pragma once

struct Fp32Dot {
  using Input = float;
  using Sum = Floats;
  static constexpr int kWeights = 1, kPasses = 1;
  static INLINE Bits unpack(Bits lane, int) { return lane; }
  static INLINE Sum add(Sum sum, Bits weights, Bits inputs) {
    return fma(Floats(weights), Floats(inputs), sum);
  }
};

// A bfloat16 is the top half of a float, so widening it is a shift or a mask.
struct WidenedBf16Dot : Fp32Dot {
  static constexpr int kWeights = 2, kPasses = 2;
  static INLINE Bits unpack(Bits lane, int pass) {
    return pass == 0 ? lane << 16 : lane & 0xffff0000;
  }
};
