// How a linear layer's weights lie in memory, and packing them there.
//
//   a matrix:  kStreams planes, then for each panel a scale and a bias for each output
//   a plane:   every kStreams-th step (see tile.h) of each panel
//
// So a tile reads from several places in turn, and goes on from each of them in the next panel.
// Memory's latency limits one such stream, and a core fetches several side by side.
//
// In int8, weights and inputs first pass through a Hadamard transform, which flattens their
// outliers. Integer weights are scaled per output, and inputs per group of kGroup.
#pragma once

template <class Dot>
constexpr bool kQuantized = Dot::kWeights == 4;

INLINE float inverse_scale(float largest) { return largest > 1e-30f ? 127 / largest : 0; }

template <class Dot>
struct PackedPanel {
  Index plane_bytes;
  Byte *start, *scales;

  PackedPanel(const Matrix& matrix, Index panel)
      : plane_bytes(bytes_of_plane(matrix.inputs, matrix.panels)),
        start(matrix.data + panel * steps(matrix.inputs) / kStreams * kStepBytes),
        scales(matrix.data + kStreams * plane_bytes + panel * 2 * kStepBytes) {}

  Byte* step(Index i) const {
    return start + i % kStreams * plane_bytes + i / kStreams * kStepBytes;
  }
  Byte* biases() const { return scales + kStepBytes; }

  static Index steps(Index inputs) { return round_up(inputs, kBlock) / Dot::kWeights; }
  static Index bytes_of_plane(Index inputs, Index panels) {
    // The 17 lines keep the planes in different sets of the cache.
    return round_up(panels * steps(inputs) / kStreams * kStepBytes, 4096) + 17 * kLineBytes;
  }
  static Index matrix_bytes(Index inputs, Index panels) {
    return kStreams * bytes_of_plane(inputs, panels) + panels * 2 * kStepBytes;
  }

  static void pack(const Matrix& matrix, Index slot, float* row, float bias) {
    const Index padded = round_up(matrix.inputs, kBlock);
    const PackedPanel panel(matrix, slot / kPanelWidth);
    const Index lane = slot % kPanelWidth * 4;
    if (matrix.center) {
      for (Index i = 0; i < matrix.inputs; ++i) {
        row[i] = (row[i] - matrix.center[i]) / matrix.spread[i];
      }
    }
    float scale = 1;
    if constexpr (kQuantized<Dot>) {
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
          store<std::uint32_t>(panel.step((i + j) / 4) + lane, lanes[j]);
        }
      }
    } else {
      if constexpr (kFixedPoint<Dot>) {
        scale = 0;
        for (Index begin = 0; begin < padded; begin += kGroup) {
          const auto read = [&](Index i) { return load(row + begin + i); };
          const float unit = unit_by_norm(read, min(kGroup, padded - begin));
          if (unit > scale || unit != unit) scale = unit;
        }
      }
      const float factor = 1 / scale;
      store_column<Dot>([&](Index i) { return load(row + i) * factor; }, padded,
                        [&](Index step) { return panel.step(step) + lane; });
    }
    store(panel.scales + lane, scale);
    store(panel.biases() + lane, bias);
  }
};
