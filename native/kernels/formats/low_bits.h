// int4 and int6: Inferry's own formats of fewer than 8 bits.
//
// Each group of weights is transformed to look normally distributed (see hadamard.h), and gets a
// bfloat16 scale. A code stands for a byte, so from there on the arithmetic is int8's.
#pragma once

// What the formats have in common, whatever their bits.
struct ScaledGroups {
  using Rounding = ByteInputs<WithinGroup>;
  using Inputs = Prepared<Rounding>;
  struct Factors {
    Products scales;
  };

  template <int kRows, class Source>
  static INLINE void add(const Inputs& rows, Index blocks, const Source& source,
                         const Factors& factors, Products* products) {
    GroupSums<WithinGroup, kRows> sums(rows);
    for (Index block = 0; block < blocks; ++block) {
      const auto bytes = source(block);
      UNROLL for (int step = 0; step < kCodeSteps; ++step) {
        sums.add(block * kCodeSteps, step, [&](int v) { return bytes(step, v); });
      }
    }
    for_each_sum<kRows>([&](int r, int v) {
      products[r][v] =
          fma(sums(r, v) * factors.scales[v], splat(rows.header(r).scale), products[r][v]);
    });
  }

  template <class Dot = Int8Dot>
  static INLINE void add_expanded(const Inputs& inputs, Index rows, Index blocks,
                                  const Byte* expanded, Lookahead& ahead, const Factors& factors,
                                  Products* products) {
    if constexpr (kOnAmx<Dot>) {
      if (rows >= kLeastAmxRows) {
        return add_group_on_amx<Dot, true>(inputs, rows, blocks * kCodeBlock,
                                           {expanded, kStepBytes, kAmxSteps * kStepBytes},
                                           factors.scales, ahead, products);
      }
    }
    add_by_tiles<ScaledGroups>(inputs, rows, blocks, expanded, ahead, factors, products);
  }
};

// Sixteen levels, spaced to give a normal distribution the least error (Lloyd and Max). Eight of
// the largest are just short enough for AVX2's runs.
struct NormalLevels {
  static constexpr int kBits = 4;
  static constexpr float kDeviation = 24.8;  // of the distribution that they suit
  static constexpr std::int8_t kLevels[] = {-68, -51, -40, -31, -23, -16, -10, -3,
                                            3,   10,  16,  23,  31,  40,  51,  68};
  const ByteTable to_bytes{kLevels, Int8Dot::kOffset};

  // The nearest level to each value, and its code.
  static INLINE Floats nearest(Floats x, Ints& codes) {
    const Floats size = abs(x);
    Floats level = splat(kLevels[8]);
    Ints above{};
    UNROLL for (int i = 9; i < 16; ++i) {
      const Ints beyond = size > (kLevels[i - 1] + kLevels[i]) / 2.f;
      level = beyond ? splat(kLevels[i]) : level, above -= beyond;
    }
    codes = x < 0 ? 7 - above : 8 + above;
    return x < 0 ? -level : level;
  }
};

// With this many, even steps are as good.
struct EvenLevels {
  static constexpr int kBits = 6;
  static constexpr float kDeviation = 10.2;

  static INLINE Bits to_bytes(Bits codes) {
    return Bits(Bytes(codes) + std::uint8_t(Int8Dot::kOffset - 32));
  }
  static INLINE Floats nearest(Floats x, Ints& codes) {
    const Ints levels = round_to_ints(max(splat(-32), min(splat(31), x)));
    codes = levels + 32;
    return to_floats(levels);
  }
};

template <class Levels>
class LowBits : public ScaledGroups, public Levels {
 public:
  static constexpr int kBits = Levels::kBits;

  LowBits(const Matrix& matrix, Index panel)
      : scales_(reinterpret_cast<std::uint16_t*>(CodedPanel<kBits>(matrix, panel).all_factors()) +
                panel * ceil_div(matrix.inputs, kGroup) * kPanelWidth) {}

  INLINE Factors factors(Range inputs) const {
    const std::uint16_t* scales = scales_of(inputs.begin);
    __builtin_prefetch(scales + 4 * kPanelWidth);
    Factors factors;
    UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      factors.scales[v] = from_bfloat16(load<Lanes<std::uint16_t>>(scales + v * kLanes));
    }
    return factors;
  }

  static Index matrix_bytes(const Matrix& matrix) {
    return kStreams * CodedPanel<kBits>(matrix, 0).plane_bytes +
           matrix.panels * ceil_div(matrix.inputs, kGroup) * kPanelWidth * sizeof(std::uint16_t);
  }

  static void pack(const Matrix& matrix, Index slot, float* row) {
    const Index padded = round_up(matrix.inputs, kBlock), lane = slot % kPanelWidth;
    const CodedPanel<kBits> panel(matrix, slot / kPanelWidth);
    const LowBits format(matrix, slot / kPanelWidth);
    for (Index begin = 0; begin < padded; begin += kGroup) {
      const Index count = min(kGroup, padded - begin);
      float* group = row + begin;
      WithinGroup::transform([&](Index i) { return load(group + i); }, count, group);
      std::uint8_t codes[kGroup];
      format.scales_of(begin)[lane] = to_bfloat16(splat(quantize(group, count, codes)))[0];
      for (Index i = 0; i < count; i += kCodeBlock) {
        Codes<kBits>::write(panel.block((begin + i) / kCodeBlock), lane, codes + i);
      }
    }
    matrix.scales[slot] = 1.f / kBlock;
  }

  static void unpack(const Matrix& matrix, Index slot, Index begin, float* group) {
    const Index count = min(kGroup, round_up(matrix.inputs, kBlock) - begin);
    const LowBits format(matrix, slot / kPanelWidth);
    std::int8_t levels[kGroup];
    read_levels(format, CodedPanel<kBits>(matrix, slot / kPanelWidth), slot % kPanelWidth,
                {begin, begin + count}, Int8Dot::kOffset, levels);
    const Index lane = slot % kPanelWidth;
    const float scale = format.factors({begin, 0}).scales[lane / kLanes][lane % kLanes];
    const auto read = [&](Index i) {
      return to_floats(from_int8(load<Lanes<std::int8_t>>(levels + i))) * scale;
    };
    WithinGroup::transform(read, count, group);
  }

  static constexpr FormatKernels kKernels{
      0,       matrix_bytes, Inputs::row_bytes, pack,
      nullptr, unpack,       Inputs::prepare,   multiply_coded<LowBits>};

 private:
  std::uint16_t* scales_of(Index input) const { return scales_ + input / kGroup * kPanelWidth; }

  // Fills in a group's codes, and returns their scale. Of several ways to round the values, it
  // takes the one that points most nearly their way.
  static float quantize(const float* values, Index count, std::uint8_t* codes) {
    Floats squares{};
    for (Index i = 0; i < count; i += kLanes) {
      squares = fma(load(values + i), load(values + i), squares);
    }
    const float length = sum_of(squares);
    const float usual = Levels::kDeviation / __builtin_sqrtf(length / count + kLeastSquare);
    float best_fit = 0, best_factor = usual, scale = length;  // which is right for 0 and NaN
    Ints rounded;
    for (float stretch : {0.82f, 0.88f, 0.94f, 1.f, 1.06f, 1.12f}) {
      Floats along{}, own{};
      for (Index i = 0; i < count; i += kLanes) {
        const Floats x = load(values + i), level = Levels::nearest(x * (usual * stretch), rounded);
        along = fma(x, level, along), own = fma(level, level, own);
      }
      const float dot = sum_of(along), fit = dot * dot / sum_of(own);
      // The scale of least error would shrink every product a little. This one does not.
      if (fit > best_fit) best_fit = fit, best_factor = usual * stretch, scale = length / dot;
    }
    for (Index i = 0; i < count; i += kLanes) {
      Levels::nearest(load(values + i) * best_factor, rounded);
      store(codes + i, convert<std::int8_t>(rounded));
    }
    return scale;
  }

  std::uint16_t* scales_;
};
