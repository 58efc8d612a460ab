// Elementary functions of vectors.
#pragma once

// Within 2e-7 of exp(x), relatively. Exactly 0 below -87, which masking relies on.
INLINE Floats exp(Floats x) {
  const Floats bounded = min(splat(88), max(splat(-87), x));
  const Ints exponent = round_to_ints(bounded * 1.44269504f);
  // ln 2 comes in two parts, the first short enough for an exact product.
  Floats rest = fma(to_floats(exponent), splat(-0.693359375f), bounded);
  rest = fma(to_floats(exponent), splat(2.12194440e-4f), rest);
  constexpr float kTaylor[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
  Floats series = splat(1 / 5040.f);
  for (float coefficient : kTaylor) series = fma(series, rest, splat(coefficient));
  return x < -87 ? Floats{} : series * Floats((Bits(exponent) + 127) << 23);
}

// The normal distribution function, by formula 7.1.26 of Abramowitz and Stegun.
INLINE Floats normal_cdf(Floats x) {
  const Floats z = abs(x) * 0.707106781f;
  const Floats t = 1 / fma(z, splat(0.3275911f), splat(1));
  constexpr float kCoefficients[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  Floats series = splat(1.061405429f);
  for (float coefficient : kCoefficients) series = fma(series, t, splat(coefficient));
  const Floats tail = 0.5f * series * t * exp(-z * z);
  return x < 0 ? tail : 1 - tail;
}

INLINE Floats activate(Activation activation, Floats x) {
  switch (activation) {
    case Activation::none: break;
    case Activation::relu: return max(Floats{}, x);
    case Activation::gelu: return x * normal_cdf(x);
    case Activation::silu: return x / (1 + exp(-x));
    case Activation::gelu_tanh:  // (1 + tanh u) / 2 is the sigmoid of 2u
      return x / (1 + exp(x * fma(x * x, splat(-0.0713548163f), splat(-1.59576912f))));
  }
  return x;
}

// Multiplies kBlock values by a Hadamard matrix, which spreads an outlier over all of them. Doing
// so to both sides of a dot product multiplies it by kBlock, and changes nothing else.
template <int kDistance = 1>
INLINE void hadamard(Floats (&block)[kBlock / kLanes]) {
  if constexpr (kDistance < kLanes) {
    const Floats sign = (lane_numbers() & kDistance) == 0 ? splat(1) : splat(-1);
    for (Floats& x : block) x = fma(x, sign, exchange<kDistance>(x));
  } else {
    constexpr int kApart = kDistance / kLanes;
    UNROLL for (int i = 0; i < kBlock / kLanes; ++i) {
      if (i & kApart) continue;
      const Floats a = block[i], b = block[i + kApart];
      block[i] = a + b, block[i + kApart] = a - b;
    }
  }
  if constexpr (2 * kDistance < kBlock) hadamard<2 * kDistance>(block);
}

// Transforms `count` values in place, block by block. Returns their largest magnitude.
INLINE float flatten_outliers(float* values, Index count) {
  Floats largest{};
  for (Index i = 0; i < count; i += kBlock) {
    Floats block[kBlock / kLanes];
    UNROLL for (int v = 0; v < kBlock / kLanes; ++v) block[v] = load(values + i + v * kLanes);
    hadamard(block);
    UNROLL for (int v = 0; v < kBlock / kLanes; ++v) {
      store(values + i + v * kLanes, block[v]);
      largest = max(largest, abs(block[v]));
    }
  }
  return max_of(largest);
}
