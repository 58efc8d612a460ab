// Kernels that work on one row.
#pragma once

template <Dtype kDtype, class Element>
INLINE void read_row_of(const Source& source, Index row, float* out) {
  const Index size = sizeof(Element), stride = source.column_stride * size, count = source.columns;
  const Byte* in = static_cast<const Byte*>(source.data) + row * source.row_stride * size;
  for (Index i = 0; i < count; i += kLanes) {
    Element gathered[kLanes] = {};
    const Byte* from = in + i * stride;
    if (stride != size || count - i < kLanes) {
      for (Index j = 0; j < min<Index>(kLanes, count - i); ++j) {
        gathered[j] = load<Element>(from + j * stride);
      }
      from = reinterpret_cast<const Byte*>(gathered);
    }
    store_some(out + i, count - i, load_as_floats(kDtype, from));
  }
}

void read_row(const Source& source, Index row, float* out) {
  switch (source.dtype) {
    case Dtype::float16: return read_row_of<Dtype::float16, std::uint16_t>(source, row, out);
    case Dtype::bfloat16: return read_row_of<Dtype::bfloat16, std::uint16_t>(source, row, out);
    default: return read_row_of<Dtype::float32, float>(source, row, out);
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

void multiply(Activation activation, const float* x, bool repeats, const float* y, Index width,
              float* out) {
  with_activation<false>(activation, [&](auto activate) {
    for (Index i = 0; i < width; i += kLanes) {
      const Floats factor = activate(repeats ? splat(*x) : load_some(x + i, width - i));
      store_some(out + i, width - i, factor * load_some(y + i, width - i));
    }
  });
}

void add_scaled(const float* x, float scale, Index width, float* sum) {
  for (Index i = 0; i < width; i += kLanes) {
    const Index left = width - i;
    store_some(sum + i, left, fma(load_some(x + i, left), splat(scale), load_some(sum + i, left)));
  }
}

void soft_cap(float cap, Index width, float* x) {
  for (Index i = 0; i < width; i += kLanes) {
    store_some(x + i, width - i, cap * tanh(load_some(x + i, width - i) * (1 / cap)));
  }
}
