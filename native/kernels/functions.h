// Elementary functions of vectors.
#pragma once

constexpr float kLog2E = 1.44269504f;

// 2^x, with a relative error below 2e-7. Exactly 0 from -127 down, which masking relies on.
INLINE Floats exp2(Floats x) {
  // Adding this rounds x, and leaves the exponent field of 2^round(x) in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  x = min(splat(127), max(splat(-127), x));
  const Floats rounded = x + kRounder, rest = x - (rounded - kRounder);
  // A minimax fit of 2^rest, for rest within a half of 0.
  constexpr float kCoefficients[] = {0.00967151281f, 0.0555073374f, 0.240222421f, 0.693146978f, 1};
  Floats series = splat(0.00132647272f);
  for (float coefficient : kCoefficients) series = fma(series, rest, splat(coefficient));
  return series * Floats(Bits(rounded) << 23);
}

INLINE Floats sigmoid(Floats x) { return 1 / (1 + exp2(x * -kLog2E)); }
INLINE Floats tanh(Floats x) { return 2 / (1 + exp2(x * (-2 * kLog2E))) - 1; }

// The normal distribution function, by formula 7.1.26 of Abramowitz and Stegun.
INLINE Floats normal_cdf(Floats x) {
  const Floats z = abs(x) * 0.707106781f;
  const Floats t = 1 / fma(z, splat(0.3275911f), splat(1));
  constexpr float kCoefficients[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  Floats series = splat(1.061405429f);
  for (float coefficient : kCoefficients) series = fma(series, t, splat(coefficient));
  const Floats tail = 0.5f * series * t * exp2(z * z * -kLog2E);
  return x < 0 ? tail : 1 - tail;
}

// Within 2.1e-4 of GELU, which is far less than rounding to 8 bits loses, in half the operations.
// GELU lies below ReLU by a bump, which is fitted from 0 to 4 by minimax.
INLINE Floats rough_gelu(Floats x) {
  const Floats z = min(splat(4), abs(x));
  constexpr float kCoefficients[] = {-0.00730087057f, 0.0279983468f, -0.0270523136f, -0.0665935069f,
                                     0.125159463f};
  Floats series = splat(0.000637485123f);
  for (float coefficient : kCoefficients) series = fma(series, z, splat(coefficient));
  return fma(series, z * (z - 4), max(Floats{}, x));
}

constexpr float kSwigluLimit = 7;

// Calls body(function), so that the choice is made once for all the values.
template <bool kRough, class Body>
INLINE void with_activation(Activation activation, Body&& body) {
  switch (activation) {
    case Activation::none: return body([](Floats x) { return x; });
    case Activation::relu: return body([](Floats x) { return max(Floats{}, x); });
    case Activation::gelu:
      return body([](Floats x) { return kRough ? rough_gelu(x) : x * normal_cdf(x); });
    case Activation::silu: return body([](Floats x) { return x / (1 + exp2(x * -kLog2E)); });
    case Activation::tanh: return body([](Floats x) { return tanh(x); });
    case Activation::sigmoid: return body([](Floats x) { return sigmoid(x); });
    case Activation::clamped_swiglu:
      return body([](Floats x) {
        const Floats clamped = min(splat(kSwigluLimit), x);
        return clamped * sigmoid(1.702f * clamped);
      });
    case Activation::gelu_tanh:
      return body([](Floats x) {  // (1 + tanh u) / 2 is the sigmoid of 2u
        const Floats slope =
            fma(x * x, splat(-0.0713548163f * kLog2E), splat(-1.59576912f * kLog2E));
        return x / (1 + exp2(x * slope));
      });
  }
}
