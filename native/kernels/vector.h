// A vector type as wide as the instruction set's, and what can be written once over it.
// The including file defines kLanes first.
#pragma once

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Bits __attribute__((vector_size(4 * kLanes)));

template <class Element>
struct LanesOf {
  typedef Element Type __attribute__((vector_size(sizeof(Element) * kLanes)));
};
template <class Element>
using Lanes = typename LanesOf<Element>::Type;

constexpr float kInfinity = __builtin_inff();

template <class T>
INLINE T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
INLINE T max(T a, T b) {
  return a > b ? a : b;
}

// The same meaning, NaNs included. Left to itself, GCC compares and blends.
#if defined(__AVX512F__)
INLINE Floats min(Floats a, Floats b) { return _mm512_maskz_min_ps(-1, a, b); }
INLINE Floats max(Floats a, Floats b) { return _mm512_maskz_max_ps(-1, a, b); }
#elif defined(__AVX2__)
INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
#endif

template <class T = Floats>
INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}
template <class T>
INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Floats abs(Floats x) { return Floats(Bits(x) & 0x7fffffff); }

// Loads and stores that stop at the end of a row, `left` values away.
INLINE Floats load_some(const float* from, Index left, float padding = 0) {
  if (left >= kLanes) return load(from);
  Floats value = splat(padding);
  for (Index i = 0; i < left; ++i) value[i] = from[i];
  return value;
}
INLINE void store_some(float* to, Index left, Floats value) {
  if (left >= kLanes) return store(to, value);
  for (Index i = 0; i < left; ++i) to[i] = value[i];
}

template <int kDistance, int... kLane>
INLINE Floats exchange(Floats x, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(x, x, (kLane ^ kDistance)...);
#else
  return __builtin_shuffle(x, Ints{(kLane ^ kDistance)...});
#endif
}
// Swaps each lane with the one kDistance away.
template <int kDistance>
INLINE Floats exchange(Floats x) {
  return exchange<kDistance>(x, std::make_integer_sequence<int, kLanes>{});
}

// Takes lanes from `a` and `b` in turn, starting at kFirst.
template <int kFirst, int... kLane>
INLINE Bits interleave(Bits a, Bits b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Ints{(kFirst + kLane / 2 + kLane % 2 * kLanes)...});
#endif
}
// Each round rotates the bits of (row, lane) by one, until the two have changed places.
INLINE void transpose(Bits (&rows)[kLanes]) {
  constexpr int kHalf = kLanes / 2;
  constexpr std::make_integer_sequence<int, kLanes> kAll;
  UNROLL for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    Bits mixed[kLanes];
    UNROLL for (int i = 0; i < kHalf; ++i) {
      mixed[2 * i] = interleave<0>(rows[i], rows[kHalf + i], kAll);
      mixed[2 * i + 1] = interleave<kHalf>(rows[i], rows[kHalf + i], kAll);
    }
    UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
  }
}

template <int... kLane>
INLINE Ints lane_numbers(std::integer_sequence<int, kLane...>) {
  return Ints{kLane...};
}
INLINE Ints lane_numbers() { return lane_numbers(std::make_integer_sequence<int, kLanes>{}); }

template <int kDistance = kLanes / 2>
INLINE float sum_of(Floats x) {
  if constexpr (kDistance == 0) return x[0];
  else return sum_of<kDistance / 2>(x + exchange<kDistance>(x));
}
template <int kDistance = kLanes / 2>
INLINE float max_of(Floats x) {
  if constexpr (kDistance == 0) return x[0];
  else return max_of<kDistance / 2>(max(x, exchange<kDistance>(x)));
}

// Adding 1.5 * 2^23 leaves the nearest integer in the low bits of the mantissa.
INLINE Ints round_to_ints(Floats x) { return Ints(Bits(x + 0x1.8p23f) - 0x4b400000); }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats to_floats(Floats x) { return x; }

// Rounds to nearest, ties to even.
INLINE Lanes<std::uint16_t> to_bfloat16(Floats x) {
#ifdef __AVX512BF16__
  return Lanes<std::uint16_t>(_mm512_cvtneps_pbh(x));
#else
  const Bits bits = Bits(x);
  return __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, Lanes<std::uint16_t>);
#endif
}

template <class Element>
INLINE Lanes<Element> convert(Ints x) {
#ifdef __AVX512F__
  if constexpr (sizeof(Element) == 1)
    return Lanes<Element>(_mm512_maskz_cvtepi32_epi8(-1, __m512i(x)));
#elif defined(__AVX2__)
  if constexpr (std::is_integral_v<Element> && sizeof(Element) <= 2) {
    const __m256i both = __m256i(x);
    const __m128i halves =
        _mm_packs_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1));
    if constexpr (sizeof(Element) == 2) return Lanes<Element>(halves);
    else return Lanes<Element>(_mm_cvtsi128_si64(_mm_packs_epi16(halves, halves)));
  }
#endif
  return __builtin_convertvector(x, Lanes<Element>);
}

// How an instruction set multiplies a 32-bit lane of weights by inputs is described by a "dot":
//
//   Input, Sum   the element type of prepared inputs, and the accumulator
//   kWeights     how many weights a lane holds
//   kPasses      how many multiplications, each by 32 bits of inputs, use them all
//   unpack       the weights for one pass
//   add          sum + weights . inputs
//
// An int8 dot also says where in the lane a weight goes (kShifts), and what is added to it to suit
// the instruction (kOffset). One whose sums are too narrow for more than a short run of steps says
// so here: see isa/avx2.h.
template <class Dot>
constexpr bool kSumsRuns = false;
