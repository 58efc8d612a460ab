// Linear layers: packing weights, preparing inputs, and their product.
//
//   a panel:         its steps (see tile.h), then a scale and a bias for each output
//   a prepared row:  the inputs, then a RowHeader, then in int8 a GroupHeader for each group
//
// In int8, weights and inputs first pass through a Hadamard transform, which flattens their
// outliers. Then weights are scaled per output, and inputs per group of kGroup.
#pragma once

constexpr Index kGroup = 4 * kBlock;
constexpr Index kLookahead = 4096;  // how far ahead a lone tile prefetches its own panel

struct RowHeader {
  float shift;  // input . center, which every output gets back
};
struct GroupHeader {
  float scale;
  std::int32_t excess;  // what the dot's kOffset adds to each sum
};

template <class Dot>
struct LinearKernels {
  using Input = typename Dot::Input;
  static constexpr bool kQuantized = Dot::kWeights == 4;

  static Index steps(Index inputs) { return round_up(inputs, kBlock) / Dot::kWeights; }
  static Index input_bytes(Index inputs) { return round_up(inputs, kBlock) * sizeof(Input); }
  static Index panel_bytes(Index inputs) { return (steps(inputs) + 2) * kStepBytes; }

  static Index prepared_bytes(Index inputs) {
    const Index headers = sizeof(RowHeader) + ceil_div(inputs, kGroup) * sizeof(GroupHeader);
    // An odd number of lines keeps the rows of a tile in different sets of the cache.
    return (ceil_div(input_bytes(inputs) + headers, kLineBytes) | 1) * kLineBytes;
  }

  static float inverse_scale(float largest) { return largest > 1e-30f ? 127 / largest : 0; }

  static void pack(const Matrix& matrix, Index slot, float* row, float bias) {
    const Index padded = round_up(matrix.inputs, kBlock);
    Byte* column = matrix.data + slot / kPanelWidth * matrix.panel_bytes + slot % kPanelWidth * 4;
    if (matrix.center) {
      for (Index i = 0; i < matrix.inputs; ++i) {
        row[i] = (row[i] - matrix.center[i]) / matrix.spread[i];
      }
    }
    float scale = 1;
    if constexpr (kQuantized) {
      const float largest = flatten_outliers([&](Index i) { return load(row + i); }, padded, row);
      scale = largest / (127 * kBlock);
      const float factor = inverse_scale(largest);
      Bits shifts;
      for (int i = 0; i < kLanes; ++i) shifts[i] = Dot::kShifts[i % 4];
      for (Index i = 0; i < padded; i += kLanes) {
        Bits lanes = (Bits(round_to_ints(load(row + i) * factor) + Dot::kOffset) & 0xff) << shifts;
        lanes |= Bits(exchange<1>(Floats(lanes)));
        lanes |= Bits(exchange<2>(Floats(lanes)));
        UNROLL for (int j = 0; j < kLanes; j += 4) {
          store<std::uint32_t>(column + (i + j) / 4 * kStepBytes, lanes[j]);
        }
      }
    } else {
      store_column<Dot>(column, row, padded);
    }
    store(column + steps(matrix.inputs) * kStepBytes, scale);
    store(column + (steps(matrix.inputs) + 1) * kStepBytes, bias);
  }

  // Converts read(0) to read(inputs), which is padded with zeros.
  template <class Read>
  static INLINE void convert_row(Read read, Index inputs, Input* out, Byte* headers) {
    const Index padded = round_up(inputs, kBlock);
    if constexpr (!kQuantized) {
      for (Index i = 0; i < padded; i += kLanes) store_inputs(out + i, read(i));
    } else {
      for (Index begin = 0; begin < padded; begin += kGroup, headers += sizeof(GroupHeader)) {
        const Index count = min(kGroup, padded - begin);
        alignas(kLineBytes) float flat[kGroup];
        const float largest =
            flatten_outliers([&](Index i) { return read(begin + i); }, count, flat);
        const float factor = inverse_scale(largest);
        Bits total{};
        for (Index i = 0; i < count; i += kLanes) {
          const Ints rounded = round_to_ints(load(flat + i) * factor);
          store(out + begin + i, convert<Input>(rounded));
          total += Bits(rounded);
        }
        const Ints excess = round_to_ints(splat(sum_of(to_floats(Ints(total)))));
        store(headers, GroupHeader{largest / 127, std::int32_t(Bits(excess)[0] * Dot::kOffset)});
      }
    }
  }

  static void prepare(const Matrix& matrix, const float* row, Byte* prepared) {
    const Index inputs = matrix.inputs;
    Byte* header = prepared + input_bytes(inputs);
    const auto convert = [&](auto read) {
      convert_row(read, inputs, reinterpret_cast<Input*>(prepared), header + sizeof(RowHeader));
    };
    const auto padded = [&](const float* values, Index i) {
      return load_some(values + i, inputs - i);
    };
    Floats shift{};
    if (matrix.center) {
      for (Index i = 0; i < inputs; i += kLanes) {
        shift = fma(padded(row, i), padded(matrix.center, i), shift);
      }
      convert([&](Index i) { return padded(row, i) * padded(matrix.spread, i); });
    } else if (inputs % kBlock) {
      convert([&](Index i) { return padded(row, i); });
    } else {
      convert([&](Index i) { return load(row + i); });
    }
    store(header, RowHeader{sum_of(shift)});
  }

  template <int kRows>
  static NOINLINE void multiply(const Linear& linear, Index row, const Byte* panel,
                                Prefetcher& shared, Floats (*products)[kPanelVectors]) {
    const Index stride = linear.input_stride, all_steps = steps(linear.matrix.inputs);
    const Byte* inputs = linear.input + row * stride;
    const Byte* header = inputs + input_bytes(linear.matrix.inputs) + sizeof(RowHeader);
    const Index group_steps = kQuantized ? kGroup / Dot::kWeights : all_steps;
    Prefetcher prefetcher = shared;
    for (Index begin = 0; begin < all_steps; begin += group_steps, header += sizeof(GroupHeader)) {
      Tile<Dot, kRows> tile;
      for (Index step = begin, end = min(begin + group_steps, all_steps); step < end; ++step) {
        prefetcher.step();
        tile.add_step(inputs, stride, panel, step);
      }
      UNROLL for (int r = 0; r < kRows; ++r) {
        UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          if constexpr (kQuantized) {
            const auto& group = *reinterpret_cast<const GroupHeader*>(header + r * stride);
            auto sum = tile.sums[r][v];
            if constexpr (Dot::kOffset != 0) sum -= group.excess;
            products[r][v] =
                fma(to_floats(sum), splat(group.scale), begin ? products[r][v] : Floats{});
          } else {
            products[r][v] = tile.sums[r][v];
          }
        }
      }
    }
    shared = prefetcher;
  }

  // Turns the products of some rows and one panel into outputs.
  static NOINLINE void finish(const Linear& linear, Range rows, Index panel_index,
                              const Byte* panel, const Floats (*products)[kPanelVectors]) {
    constexpr int kHalf = kPanelVectors / 2;
    Floats scales[kPanelVectors], biases[kPanelVectors];
    const Byte* tail = panel + steps(linear.matrix.inputs) * kStepBytes;
    __builtin_memcpy(scales, tail, kStepBytes);
    __builtin_memcpy(biases, tail + kStepBytes, kStepBytes);
    const Byte* headers = linear.input + input_bytes(linear.matrix.inputs);
    const Index input_stride = linear.input_stride;
    const Rows output = linear.output, residual = linear.residual;
    const bool gated = linear.gated;
    const Index column = panel_index * (gated ? kPanelWidth / 2 : kPanelWidth);

    with_activation(linear.activation, [&](auto activate) {
      for (Index row = rows.begin; row < rows.end; ++row) {
        const float shift = load<RowHeader>(headers + row * input_stride).shift;
        const auto affine = [&](int v) {
          return fma(products[row - rows.begin][v], scales[v], biases[v] + shift);
        };
        const auto emit = [&](int v, Floats y) {
          if (residual.data) y += load(residual.data + row * residual.stride + column + v * kLanes);
          store(output.data + row * output.stride + column + v * kLanes, y);
        };
        if (gated) {
          UNROLL for (int v = 0; v < kHalf; ++v) emit(v, activate(affine(v)) * affine(kHalf + v));
        } else {
          UNROLL for (int v = 0; v < kPanelVectors; ++v) emit(v, activate(affine(v)));
        }
      }
    });
  }

  static void linear(const Linear& linear, Range rows, Index panel_index, const Byte* upcoming) {
    const Byte* panel = linear.matrix.data + panel_index * linear.matrix.panel_bytes;
    // A lone tile streams its panel from memory. Several tiles find theirs in the cache, and share
    // the work of fetching the next.
    const Index tiles = ceil_div(rows.end - rows.begin, kTileRows);
    Prefetcher prefetcher{tiles == 1 ? panel + kLookahead : upcoming, ceil_div(kStepBytes, tiles)};
    for_each_tile(rows, [&](Index row, auto height) {
      Floats products[height][kPanelVectors];
      multiply<height>(linear, row, panel, prefetcher, products);
      finish(linear, {row, row + height}, panel_index, panel, products);
    });
  }
};
