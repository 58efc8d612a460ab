// Fixed point: a vector as 16-bit integers, and the one unit that they count in.
//
// A vector is at most 2^15 units long, so the dot product of two fits 32 bits. Units are powers of
// two, so that scaling rounds nothing.
#pragma once

template <class Dot>
constexpr bool kFixedPoint = std::is_same_v<typename Dot::Input, std::int16_t>;

// The least unit of which `magnitude` is under 2^kBits, with room for rounding. NaN if not finite.
template <int kBits>
INLINE float unit_of(float magnitude) {
  const float bound = magnitude * 1.001f;
  const std::uint32_t power = load<std::uint32_t>(&bound) & 0x7f800000;
  return load<float>(&power) / (1 << (kBits - 1)) + (bound - bound);
}

// Zeros too get a unit, and no sum of squares is a denormal, which is slow.
constexpr float kLeastSquare = 1e-36f;

// The unit for read(0) to read(count).
template <class Read>
INLINE float unit_by_norm(Read read, Index count) {
  Floats squares = splat(kLeastSquare);
  for (Index i = 0; i < count; i += kLanes) {
    const Floats x = read(i);
    squares = fma(x, x, squares);
  }
  return unit_of<15>(__builtin_sqrtf(sum_of(squares)));
}

// The largest magnitude, which is never 0. NaN if any value is not finite.
template <class Read>
INLINE float largest_of(Read read, Index count) {
  Floats largest = splat(kLeastSquare * 0x1p12f), nans{};
  for (Index i = 0; i < count; i += kLanes) {
    const Floats x = read(i);
    largest = max(largest, abs(x)), nans += x - x;
  }
  return max_of(largest) + sum_of(nans);
}

// The unit for values that will each be summed with one from kGroup other such vectors: 2^8 values
// under 2^12 are under 2^16 long, which still fits.
template <class Read>
INLINE float unit_by_largest(Read read, Index count) {
  static_assert(kGroup <= 1 << 8);
  return unit_of<12>(largest_of(read, count));
}

// `out` may overlay what has been read.
template <class Read>
INLINE void store_in_units(Read read, Index count, float unit, std::int16_t* out) {
  const float factor = 1 / unit;
  for (Index i = 0; i < count; i += kLanes) store_inputs(out + i, read(i) * factor);
}

// Converts read(0) to read(count) for a dot of 16 or 32 bits, and returns their unit.
template <class Read, class Input>
INLINE float to_inputs(Read read, Index count, Input* out) {
  for (Index i = 0; i < count; i += kLanes) store_inputs(out + i, read(i));
  return 1;
}
template <class Read>
INLINE float to_inputs(Read read, Index count, std::int16_t* out) {
  const float unit = unit_by_norm(read, count);
  store_in_units(read, count, unit, out);
  return unit;
}
