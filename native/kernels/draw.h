// Drawing a token. Top-k, top-p and min-p each keep the tokens whose weight reaches some floor, so
// the floors are found by bisection and the vocabulary is never sorted. Ties stay together.
#pragma once

// Sums measure(weight) over the weights that reach `floor`. `count` is a multiple of kBlock.
template <class Measure>
INLINE float sum_from(float floor, const float* weights, Index count, Measure measure) {
  Floats sums[4] = {};
  for (Index i = 0; i < count; i += 4 * kLanes) {
    UNROLL for (int v = 0; v < 4; ++v) {
      const Floats weight = load(weights + i + v * kLanes);
      sums[v] += weight >= floor ? measure(weight) : Floats{};
    }
  }
  return sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// The highest floor, from `floor` to 1, that leaves a sum of at least `wanted`. Positive floats are
// ordered as their bits are.
template <class Measure>
INLINE float raise_floor(float floor, float wanted, const float* weights, Index count,
                         Measure measure) {
  const float one = 1;
  std::uint32_t low = load<std::uint32_t>(&floor), high = load<std::uint32_t>(&one);
  while (low < high) {
    const std::uint32_t middle = high - (high - low) / 2;
    if (sum_from(load<float>(&middle), weights, count, measure) >= wanted) low = middle;
    else high = middle - 1;
  }
  return load<float>(&low);
}

Index draw(const Draw& draw, const float* logits, Index count, float* weights) {
  Floats largest = splat(-kInfinity);
  Ints broken{};
  for (Index i = 0; i < count; i += kLanes) {
    const Floats x = load_some(logits + i, count - i, -kInfinity);
    largest = max(largest, x);
    broken |= x != x;
  }
  const float top = max_of(largest);
  if (sum_of(to_floats(broken)) != 0 || !__builtin_isfinite(top)) return -1;

  if (draw.temperature == 0) {
    // The maximum is in one of these lanes, so the others need no second look.
    Index first = count;
    for (Index lane = 0; lane < kLanes; ++lane) {
      if (largest[lane] != top) continue;
      Index i = lane;
      while (logits[i] != top) i += kLanes;
      first = min(first, i);
    }
    return first;
  }

  const Index padded = round_up(count, kBlock);
  const float sharpness = float(min(max(kLog2E / draw.temperature, 1e-30), 1e30));
  for (Index i = 0; i < padded; i += kLanes) {
    store(weights + i, exp2((load_some(logits + i, count - i, -kInfinity) - top) * sharpness));
  }

  const auto number = [](Floats) { return splat(1); };
  const auto mass = [](Floats weight) { return weight; };
  float floor = __FLT_MIN__;
  if (draw.top_k > 0 && draw.top_k < count) {
    floor = raise_floor(floor, draw.top_k, weights, padded, number);
  }
  if (draw.top_p < 1) {
    const float wanted = draw.top_p * sum_from(floor, weights, padded, mass);
    floor = raise_floor(floor, wanted, weights, padded, mass);
  }
  floor = max(floor, float(draw.min_p));

  // Find the block that the draw falls in, then the token. Rounding may leave a little of the draw
  // over, which goes to the last candidate.
  double left = 0;
  for (Index i = 0; i < padded; i += kBlock) left += sum_from(floor, weights + i, kBlock, mass);
  left *= draw.uniform;
  Index block = 0;
  for (Index i = 0; i < padded; i += kBlock) {
    const float sum = sum_from(floor, weights + i, kBlock, mass);
    if (sum > 0) block = i;
    if (left < sum) break;
    left -= sum;
  }
  Index token = block;
  for (Index i = block; i < block + kBlock && left >= 0; ++i) {
    if (weights[i] >= floor) token = i, left -= weights[i];
  }
  return token;
}
