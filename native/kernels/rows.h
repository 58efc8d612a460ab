// Kernels that work on one row.
#pragma once

INLINE float from_bfloat16(std::uint16_t half) {
  const std::uint32_t bits = std::uint32_t(half) << 16;
  return load<float>(&bits);
}

INLINE float from_float16(std::uint16_t half) {
  // Moved into a float's fields, the value is 2^112 too small, subnormals included.
  std::uint32_t bits = std::uint32_t(half & 0x8000) << 16 | std::uint32_t(half & 0x7fff) << 13;
  if ((half & 0x7c00) == 0x7c00) bits |= 0x7f800000;  // infinity or NaN
  return load<float>(&bits) * 0x1p112f;
}

template <class Element, class Widen>
INLINE void read_row_of(const Source& source, Index row, float* __restrict out, Widen widen) {
  const Index size = sizeof(Element), stride = source.column_stride * size, count = source.columns;
  const Byte* in = static_cast<const Byte*>(source.data) + row * source.row_stride * size;
  if (stride == size) {  // apart, so that the compiler makes vectors of it
    for (Index i = 0; i < count; ++i) out[i] = widen(load<Element>(in + i * size));
  } else {
    for (Index i = 0; i < count; ++i) out[i] = widen(load<Element>(in + i * stride));
  }
}

void read_row(const Source& source, Index row, float* out) {
  using Half = std::uint16_t;
  switch (source.dtype) {
    case Dtype::float32: return read_row_of<float>(source, row, out, [](float x) { return x; });
    case Dtype::float16:
      return read_row_of<Half>(source, row, out, [](Half x) { return from_float16(x); });
    case Dtype::bfloat16:
      return read_row_of<Half>(source, row, out, [](Half x) { return from_bfloat16(x); });
  }
}

void round_to_bfloat16(const float* in, Index count, std::uint16_t* out) {
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) store(out + i, to_bfloat16(load(in + i)));
  for (; i < count; ++i) out[i] = to_bfloat16(splat(in[i]))[0];
}

void norm(const Norm& norm, const float* in, Index width, float* out) {
  const Index run = norm.width;
  for (const float* end = in + width; in < end; in += run, out += run) {
    Floats total{}, squares{};
    if (norm.centered) {
      for (Index i = 0; i < run; i += kLanes) total += load_some(in + i, run - i);
    }
    const float mean = sum_of(total) / run;
    for (Index i = 0; i < run; i += kLanes) {
      const Floats x = load_some(in + i, run - i, mean) - mean;
      squares = fma(x, x, squares);
    }
    const float factor = 1 / __builtin_sqrtf(sum_of(squares) / run + norm.epsilon);
    for (Index i = 0; i < run; i += kLanes) {
      Floats y = (load_some(in + i, run - i) - mean) * factor * load_some(norm.weight + i, run - i);
      if (norm.bias) y += load_some(norm.bias + i, run - i);
      store_some(out + i, run - i, y);
    }
  }
}

void rotate(const Rotary& rotary, const float* angles, const float* in, Index width, float* out) {
  const Index pairs = rotary.pairs, head = rotary.head_width;
  const float *cosines = angles, *sines = angles + pairs;
  for (const float* end = in + width; in < end; in += head, out += head) {
    if (rotary.interleaved) {
      for (Index i = 0; i < pairs; ++i) {
        const float x = in[2 * i], y = in[2 * i + 1];
        out[2 * i] = x * cosines[i] - y * sines[i];
        out[2 * i + 1] = y * cosines[i] + x * sines[i];
      }
    } else {
      for (Index i = 0; i < pairs; i += kLanes) {
        const Index left = pairs - i;
        const Floats x = load_some(in + i, left), y = load_some(in + pairs + i, left);
        const Floats cosine = load_some(cosines + i, left), sine = load_some(sines + i, left);
        store_some(out + i, left, x * cosine - y * sine);
        store_some(out + pairs + i, left, y * cosine + x * sine);
      }
    }
    for (Index i = 2 * pairs; i < head; ++i) out[i] = in[i];
  }
}
