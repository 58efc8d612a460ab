// AVX-512 with VNNI, and with BF16 where the compiler is told of it.
#pragma once

constexpr int kLanes = 16;
constexpr int kPanelVectors = 2;
constexpr int kTileRows = 8;  // 16 sums hide the latency of two pipes, and 16 rows are two tiles
#if defined(__AVX512BF16__) && !defined(INFERRY_AMX)
constexpr int kStreams = 1;  // two Zen 5 cores read codes at 44 GB/s from one, 38 from four
#else
constexpr int kStreams = 4;  // two Xeon cores read 35 GB/s from four streams each, 24 from one
#endif

#include "../vector.h"

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

#include "../float_dots.h"

#ifdef __AVX512BF16__
struct Bf16Dot {
  using Input = std::uint16_t;
  using Sum = Floats;
  static constexpr int kWeights = 2, kPasses = 1;
  static INLINE Bits unpack(Bits lane, int) { return lane; }
  static INLINE Sum add(Sum sum, Bits weights, Bits inputs) {
    return _mm512_dpbf16_ps(sum, __m512bh(weights), __m512bh(inputs));
  }
};
#else
using Bf16Dot = WidenedBf16Dot;
#endif

struct Int16Dot : WidenedInt16Dot {
  static INLINE Sum add(Sum sum, Bits weights, Bits inputs) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));  // as in VnniDot
    return sum;
  }
};

// VNNI multiplies unsigned bytes by signed ones, so the weights are stored 128 too high.
struct VnniDot : WideSums<Ints> {
  using Input = std::int8_t;
  static constexpr int kWeights = 4, kPasses = 1, kOffset = 128;
  static INLINE Bits unpack(Bits lane, int) { return lane; }
  static INLINE Sum add(Sum sum, Bits weights, Bits inputs) {
    // Given the intrinsic, GCC 12 copies every sum to another register and back.
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
    return sum;
  }
  static INLINE std::uint32_t start(const Input* inputs, Index count) {
    Sum sum{};
    for (Index i = 0; i < count; i += kBlock) {
      sum = add(sum, Bits{} + 0x80808080, load<Bits>(inputs + i));
    }
    return -std::int32_t(sum_of(to_floats(sum)));  // exact, since it is under 2^24
  }
};

template <int kBits>
using CodeDot = VnniDot;

#ifndef INFERRY_AMX
using Int8Dot = VnniDot;
#endif
