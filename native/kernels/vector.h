// A vector type as wide as the instruction set's, and what can be written once over it.
// The including file defines kLanes first.
#pragma once

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef std::uint8_t Bytes __attribute__((vector_size(4 * kLanes)));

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

INLINE Floats from_bfloat16(Lanes<std::uint16_t> halves) {
  return Floats(__builtin_convertvector(halves, Bits) << 16);
}

INLINE Floats from_float16(Lanes<std::uint16_t> halves) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(-1, __m256i(halves));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(halves));
#elif defined(__ARM_FEATURE_DOTPROD) && !defined(INFERRY_PORTABLE)
  return Floats(vcvt_f32_f16(float16x4_t(halves)));
#else
  // Moved into a float's fields, the value is 2^112 too small, subnormals included.
  const Bits half = __builtin_convertvector(halves, Bits);
  const Bits not_finite = Bits((half & 0x7c00) == 0x7c00) & 0x7f800000;
  return Floats((half & 0x8000) << 16 | (half & 0x7fff) << 13 | not_finite) * 0x1p112f;
#endif
}

// GCC would widen these a few at a time.
INLINE Ints from_int8(Lanes<std::int8_t> bytes) {
#if defined(__AVX512F__)
  return Ints(_mm512_maskz_cvtepi8_epi32(-1, __m128i(bytes)));
#elif defined(__AVX2__)
  return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<long long>(&bytes))));
#else
  return __builtin_convertvector(bytes, Ints);
#endif
}

// Two signed bytes for each lane, widened to its two halves.
INLINE Bits load_byte_pairs(const Byte* from) {
#if defined(__AVX512F__)
  return Bits(_mm512_cvtepi8_epi16(load<__m256i>(from)));
#elif defined(__AVX2__)
  return Bits(_mm256_cvtepi8_epi16(load<__m128i>(from)));
#else
  typedef std::int8_t Pairs __attribute__((vector_size(2 * kLanes)));
  typedef std::int16_t Halves __attribute__((vector_size(4 * kLanes)));
  return Bits(__builtin_convertvector(load<Pairs>(from), Halves));
#endif
}

INLINE Floats load_as_floats(Dtype dtype, const Byte* from) {
  switch (dtype) {
    case Dtype::float16: return from_float16(load<Lanes<std::uint16_t>>(from));
    case Dtype::bfloat16: return from_bfloat16(load<Lanes<std::uint16_t>>(from));
    case Dtype::int8: return to_floats(from_int8(load<Lanes<std::int8_t>>(from)));
    case Dtype::uint8: return to_floats(from_int8(load<Lanes<std::int8_t>>(from)) & 0xff);
    default: return load(from);
  }
}

// Sixteen bytes, of which each byte of a vector picks one.
class ByteTable {
 public:
  INLINE ByteTable(const std::int8_t (&entries)[16], int added) {
    for (int i = 0; i < 4 * kLanes; i += 16) __builtin_memcpy((Byte*)&entries_ + i, entries, 16);
    entries_ += std::uint8_t(added);
  }

  INLINE Bits operator()(Bits indices) const {
#if defined(__AVX512F__)
    return Bits(_mm512_shuffle_epi8(__m512i(entries_), __m512i(indices)));
#elif defined(__AVX2__)
    return Bits(_mm256_shuffle_epi8(__m256i(entries_), __m256i(indices)));
#elif defined(__ARM_FEATURE_DOTPROD) && !defined(INFERRY_PORTABLE)
    return Bits(vqtbl1q_u8(uint8x16_t(entries_), uint8x16_t(indices)));
#else
    return picked(Bytes(indices));
#endif
  }

 private:
  NOINLINE Bits picked(Bytes bytes) const {
    for (int i = 0; i < 4 * kLanes; ++i) bytes[i] = entries_[bytes[i]];
    return Bits(bytes);
  }

  Bytes entries_;
};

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
// A dot of bytes has more:
//
//   kOffset      what is added to a signed weight when it is stored, to suit the instruction
//   kRunSteps    how many steps one `Sum` may take in
//   start        what the sums of a run of these inputs begin at, which takes the offset back out
//   widen        a run's sum, in a type that holds a whole group's
//   full_scale   the least magnitude that may be rounded to 127, given the largest of some values
//
// `CodeDot<kBits>` multiplies bytes that were rounded elsewhere, and so can't be scaled to suit it:
// codes below 2^kBits, or with 8 bits any signed weights, plus kOffset. A run is at most 8 steps,
// and starts at 0.

// What the dots of bytes have in common whose sums never overflow.
template <class Total>
struct WideSums {
  using Sum = Total;
  static constexpr int kRunSteps = kGroup / 4;
  static INLINE Sum widen(Sum sum) { return sum; }
  template <bool kInputs>
  static INLINE float full_scale(const float*, Index, float largest) {
    return largest;
  }
};

// For an instruction set that can't multiply pairs of 16-bit integers at once.
struct WidenedInt16Dot {
  using Input = std::int16_t;
  using Sum = Ints;
  static constexpr int kWeights = 2, kPasses = 1;
  static INLINE Bits unpack(Bits lane, int) { return lane; }
  static INLINE Sum add(Sum sum, Bits weights, Bits inputs) {
    const auto low = [](Bits x) { return Ints(x << 16) >> 16; };
    return sum + low(weights) * low(inputs) + (Ints(weights) >> 16) * (Ints(inputs) >> 16);
  }
};

// For the dots of each instruction set that AMX multiplies instead: see amx_tile.h.
template <class Dot>
constexpr bool kOnAmx = false;
template <class Dot>
struct TileUnit;
