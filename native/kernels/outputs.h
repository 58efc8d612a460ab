// Turning the products of some rows and one panel into a linear layer's outputs.
#pragma once

// `shifts` is where the first row's RowHeader lies. `kRough` allows a quicker activation.
template <bool kRough>
NOINLINE void finish(const Linear& linear, Range rows, Index panel, const Byte* shifts,
                     const Products* products) {
  constexpr int kHalf = kPanelVectors / 2;
  Products scales, biases;
  __builtin_memcpy(scales, linear.matrix.scales + panel * kPanelWidth, sizeof scales);
  __builtin_memcpy(biases, linear.matrix.biases + panel * kPanelWidth, sizeof biases);
  const Index input_stride = linear.input_stride;
  const Rows output = linear.output, residual = linear.residual;
  const float* const* addends = linear.addends;
  const bool gated = linear.gated, clamps = linear.activation == Activation::clamped_swiglu;
  const Index column = (panel - linear.first_panel) * (gated ? kPanelWidth / 2 : kPanelWidth);

  with_activation<kRough>(linear.activation, [&](auto activate) {
    for (Index row = rows.begin; row < rows.end; ++row, ++products, shifts += input_stride) {
      const float shift = load<RowHeader>(shifts).shift;
      const float* addend = addends ? addends[row] : nullptr;
      const auto affine = [&](int v) {
        const Floats y = fma((*products)[v], scales[v], biases[v] + shift);
        if (!addend) return y;
        const Index own = gated && v >= kHalf ? output.width + (v - kHalf) * kLanes : v * kLanes;
        return y + load(addend + column + own);
      };
      const auto emit = [&](int v, Floats y) {
        if (residual.data) y += load(residual.data + row * residual.stride + column + v * kLanes);
        store(output.data + row * output.stride + column + v * kLanes, y);
      };
      if (gated) {
        UNROLL for (int v = 0; v < kHalf; ++v) {
          Floats up = affine(kHalf + v);
          if (clamps) up = min(splat(kSwigluLimit), max(splat(-kSwigluLimit), up)) + 1;
          emit(v, activate(affine(v)) * up);
        }
      } else {
        UNROLL for (int v = 0; v < kPanelVectors; ++v) emit(v, activate(affine(v)));
      }
    }
  });
}

template <bool kRough, class Rounding>
INLINE void finish(const Linear& linear, Range rows, Index panel, const Products* products) {
  const Byte* shifts = Prepared<Rounding>(linear, rows.begin).headers - sizeof(RowHeader);
  finish<kRough>(linear, rows, panel, shifts, products);
}

INLINE void prefetch_scales(const Matrix& matrix, Index panel) {
  Prefetcher{reinterpret_cast<const Byte*>(matrix.scales + panel * kPanelWidth), 0}.fetch(0);
  Prefetcher{reinterpret_cast<const Byte*>(matrix.biases + panel * kPanelWidth), 0}.fetch(0);
}
