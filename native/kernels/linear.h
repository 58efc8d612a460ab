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
template <class Dot, bool = kSumsRuns<Dot>>
struct GroupHeaderOf {
  float scale;
  std::int32_t excess;  // what the dot's kOffset adds to each sum
};
template <class Dot>
struct GroupHeaderOf<Dot, true> {
  float scale;
  std::uint32_t starts[kGroup / 4 / Dot::kRunSteps];
};

template <class Dot>
struct LinearKernels {
  using Input = typename Dot::Input;
  using GroupHeader = GroupHeaderOf<Dot>;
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
      float largest = flatten_outliers([&](Index i) { return load(row + i); }, padded, row);
      if constexpr (kSumsRuns<Dot>) largest = Dot::template full_scale<false>(row, padded, largest);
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
        float largest = flatten_outliers([&](Index i) { return read(begin + i); }, count, flat);
        if constexpr (kSumsRuns<Dot>)
          largest = Dot::template full_scale<true>(flat, count, largest);
        const float factor = inverse_scale(largest);
        Bits total{};
        for (Index i = 0; i < count; i += kLanes) {
          const Ints rounded = round_to_ints(load(flat + i) * factor);
          store(out + begin + i, convert<Input>(rounded));
          total += Bits(rounded);
        }
        GroupHeader& header = *reinterpret_cast<GroupHeader*>(headers);
        header.scale = largest / 127;
        if constexpr (kSumsRuns<Dot>) {
          for (Index run = 0; run < count / 4 / Dot::kRunSteps; ++run) {
            header.starts[run] = Dot::start(out + begin + run * 4 * Dot::kRunSteps);
          }
        } else {
          header.excess =
              Bits(round_to_ints(splat(sum_of(to_floats(Ints(total))))))[0] * Dot::kOffset;
        }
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

  static INLINE const GroupHeader& group_at(const Byte* header) {
    return *reinterpret_cast<const GroupHeader*>(header);
  }

  // Calls take(row, vector, sum) for each sum of a tile over one group's steps.
  template <int kRows, class Take>
  static INLINE void sum_group(const Byte* inputs, const Byte* header, Index stride,
                               const Byte* panel, Range steps, Prefetcher& prefetcher, Take take) {
    if constexpr (kSumsRuns<Dot>) {
      Ints totals[kRows][kPanelVectors];
      for_each_sum<kRows>([&](int r, int v) { totals[r][v] = Ints{}; });
      for (Index step = steps.begin, run = 0; step < steps.end; step += Dot::kRunSteps, ++run) {
        Tile<Dot, kRows> tile;
        for_each_sum<kRows>(
            [&](int r, int v) { tile.sums[r][v] += group_at(header + r * stride).starts[run]; });
        UNROLL for (Index i = 0; i < Dot::kRunSteps; ++i) {
          prefetcher.step();
          tile.add_step(inputs + 4 * step, stride, panel + step * kStepBytes, i);
        }
        for_each_sum<kRows>([&](int r, int v) { totals[r][v] += Dot::widen(tile.sums[r][v]); });
      }
      for_each_sum<kRows>([&](int r, int v) { take(r, v, to_floats(totals[r][v])); });
    } else {
      Tile<Dot, kRows> tile;
      for (Index step = steps.begin; step < steps.end; ++step) {
        prefetcher.step();
        tile.add_step(inputs, stride, panel, step);
      }
      for_each_sum<kRows>([&](int r, int v) {
        auto sum = tile.sums[r][v];
        if constexpr (kQuantized) {
          if constexpr (Dot::kOffset != 0) sum -= group_at(header + r * stride).excess;
        }
        take(r, v, to_floats(sum));
      });
    }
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
      const Range group{begin, min(begin + group_steps, all_steps)};
      sum_group<kRows>(inputs, header, stride, panel, group, prefetcher,
                       [&](int r, int v, Floats sum) {
                         if constexpr (kQuantized) {
                           const float scale = group_at(header + r * stride).scale;
                           sum = fma(sum, splat(scale), begin ? products[r][v] : Floats{});
                         }
                         products[r][v] = sum;
                       });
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

    with_activation<kQuantized>(linear.activation, [&](auto activate) {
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
