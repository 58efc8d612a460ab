// Kernels that carry a state from one token to the next. A state's rows are padded to
// kStateColumns.
#pragma once

void convolve(const Convolution& layer, const float* in, Index width, const float* before,
              float* after, float* out) {
  const Index last = layer.taps - 1, stride = layer.stride;
  const Index state_stride = round_up(width, kStateColumns);
  with_activation<false>(layer.activation, [&](auto activate) {
    for (Index i = 0; i < width; i += kLanes) {
      Floats sum = load(layer.bias + i);
      for (Index tap = 0; tap <= last; ++tap) {
        const Floats x =
            tap < last ? load(before + tap * state_stride + i) : load_some(in + i, width - i);
        sum = fma(x, load(layer.weights + tap * stride + i), sum);
        if (tap > 0) store(after + (tap - 1) * state_stride + i, x);
      }
      store_some(out + i, width - i, activate(sum));
    }
  });
}

// No column of the state affects another. They lie in strips, each of which stays in L1 between the
// two passes.
void delta_rule(const DeltaRule& token, const float* before, float* after, float* out) {
  constexpr int kVectors = 4;
  constexpr Index kStrip = kVectors * kLanes;
  static_assert(kStateColumns % kStrip == 0);
  const Index rows = token.key_width;
  const Floats decay = splat(token.decay);
  for (Index column = 0; column < token.value_width; column += kStrip) {
    Floats recalled[kVectors] = {}, change[kVectors], output[kVectors] = {};
    for (Index r = 0; r < rows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        recalled[v] = fma(splat(token.key[r]), load(before + r * kStrip + v * kLanes), recalled[v]);
      }
    }
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const Index i = column + v * kLanes;
      const Floats value = load_some(token.value + i, token.value_width - i);
      change[v] = (value - decay * recalled[v]) * token.rate;
    }
    for (Index r = 0; r < rows; ++r, before += kStrip, after += kStrip) {
      const Floats key = splat(token.key[r]), query = splat(token.query[r]);
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats state = fma(key, change[v], decay * load(before + v * kLanes));
        store(after + v * kLanes, state);
        output[v] = fma(query, state, output[v]);
      }
    }
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const Index i = column + v * kLanes;
      store_some(out + i, token.value_width - i, output[v]);
    }
  }
}
