// AVX2 with FMA.
#pragma once

constexpr int kLanes = 8;
constexpr int kPanelVectors = 2;
constexpr int kTileRows = 5;  // 10 sums, 2 weights, an input and a product, in 16 registers
constexpr int kStreams = 4;   // two Zen 3 cores read 45 GB/s from four streams each, 30 from one

#include "../vector.h"

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

#include "../float_dots.h"

// AVX2 has no bfloat16 multiply, but one for 16-bit integers, which does twice the work of a float
// one. So 16-bit weights, keys and values are kept in fixed point: see fixed_point.h.
struct Int16Dot : WidenedInt16Dot {
  static INLINE Sum add(Sum sum, Bits weights, Bits inputs) {
    const __m256i products = _mm256_madd_epi16(__m256i(weights), __m256i(inputs));
    asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(products));  // as in Int8Dot
    return sum;
  }
};
using Bf16Dot = Int16Dot;

// The byte multiply of AVX2 gives 16-bit sums of two products, and widening them costs as much as
// making them. So a run of steps is summed in 16 bits, and widened once. That is exact, because
// values are scaled until nothing can overflow:
//
// - The multiply takes its weights unsigned, 128 too high, and saturates. It never does while two
//   neighbouring inputs add up to at most 128.
// - A run's sum may wrap on the way. It begins at minus what the offset adds, so it ends at the
//   true dot product, which is at most the product of the two norms.
//
// The coarser scales add 40% to the variance of the error, and it runs twice as fast as widening
// the bytes first. Runs of eight steps are 6% faster again, and add 60% to 90%.
struct Int8Dot {
  using Input = std::int8_t;
  using Sum = Bits;  // two 16-bit sums in each lane
  static constexpr int kWeights = 4, kPasses = 1, kOffset = 128;
  static constexpr int kRunSteps = 4;
  static constexpr float kWeightNorm = 195, kInputNorm = 165;
  static_assert((kWeightNorm + 1.5) * (kInputNorm + 1.5) < 1 << 15, "rounding adds to a norm");

  static INLINE Bits unpack(Bits lane, int) { return lane; }
  static INLINE Sum add(Sum sum, Bits weights, Bits inputs) {
    const __m256i products = _mm256_maddubs_epi16(__m256i(weights), __m256i(inputs));
    // Given the intrinsic, GCC makes all of a run's products first, and spills them.
    asm("vpaddw %1, %0, %0" : "+x"(sum) : "x"(products));
    return sum;
  }
  static INLINE Ints widen(Sum sum) {
    return Ints(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1)));
  }

  static INLINE std::uint32_t start(const Input* inputs, Index) {
    __m128i sum = _mm_maddubs_epi16(_mm_set1_epi8(char(kOffset)), load<__m128i>(inputs));
    sum = _mm_add_epi16(sum, _mm_srli_si128(sum, 8));
    sum = _mm_add_epi16(sum, _mm_srli_si128(sum, 4));
    return _mm_cvtsi128_si32(_mm_sub_epi16(__m128i{}, sum));
  }

  template <bool kInputs>
  static INLINE float full_scale(const float* values, Index count, float largest) {
    // Squares of values this small or large might vanish or overflow, so they are scaled first.
    const float factor = largest > 1e-30f ? 1 / largest : 0;
    Floats pairs = splat(1), norms{};
    for (Index run = 0; run < count; run += 4 * kRunSteps) {
      Floats squares{};
      UNROLL for (Index i = 0; i < 4 * kRunSteps; i += kLanes) {
        const Floats x = load(values + run + i) * factor;
        if constexpr (kInputs) pairs = max(pairs, abs(x + exchange<1>(x)));
        squares = fma(x, x, squares);
      }
      squares += exchange<1>(squares);
      norms = max(norms, squares + exchange<4>(squares));
    }
    const float norm = __builtin_sqrtf(max_of(norms));
    return largest * max(max_of(pairs), norm * (127 / (kInputs ? kInputNorm : kWeightNorm)));
  }
};

// Eight steps of 4-bit codes fit 16 bits: 16 products of at most 15 and 127.
struct NibbleDot : Int8Dot {
  static constexpr int kOffset = 0;
};

// Larger codes are widened at each step. Whole bytes could saturate the multiply, so it gets their
// magnitudes, and the inputs take on their signs.
template <bool kSigned>
struct WideningDot : WideSums<Ints> {
  using Input = std::int8_t;
  static constexpr int kWeights = 4, kPasses = 1, kOffset = 0;
  static INLINE Bits unpack(Bits lane, int) { return lane; }
  static INLINE Sum add(Sum sum, Bits weights, Bits inputs) {
    const __m256i w = __m256i(weights), x = __m256i(inputs);
    const __m256i pairs = kSigned ? _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w))
                                  : _mm256_maddubs_epi16(w, x);
    return Int16Dot::add(sum, Bits(pairs), Bits(_mm256_set1_epi16(1)));
  }
};

template <int kBits>
using CodeDot = std::conditional_t<kBits == 4, NibbleDot, WideningDot<kBits == 8>>;
