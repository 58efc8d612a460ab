// Weights that were quantized elsewhere, with a scale for each small block: see `Coding`. They are
// rearranged, and never rounded again.
//
// A panel's factors are, for each group: the outer scales and minimums, if there are any, and then
// for each block its scales and its offsets. Each of those is an array over the panel's outputs.
#pragma once

// No transform can tame these inputs' outliers, so each block is rounded to a scale of its own.
template <Index kSize>
struct BlockInputs {
  using Input = CodeDot<8>::Input;
  static constexpr Index kCount = kSize;
  struct Header {
    float scale, sum;
  };

  template <class Read>
  static INLINE void round(Read read, Index, Input* out, Header& header) {
    Floats values[kSize / kLanes], largest{}, nans{};
    UNROLL for (int v = 0; v < kSize / kLanes; ++v) {
      const Floats x = values[v] = read(v * kLanes);
      largest = max(largest, abs(x)), nans += x - x;
    }
    const float full_scale = max_of(largest), factor = inverse_scale(full_scale);
    Floats total{};  // exact, and can't overflow where a NaN has been rounded
    UNROLL for (int v = 0; v < kSize / kLanes; ++v) {
      const Ints rounded = round_to_ints(values[v] * factor);
      store(out + v * kLanes, convert<Input>(rounded));
      total += to_floats(rounded);
    }
    header.scale = full_scale / 127;
    header.sum = header.scale * sum_of(total + nans);
  }
};

// What the formats with one dot and one size of block have in common.
template <class Dot, Index kSize>
struct ScaledBlocks {
  using Rounding = BlockInputs<kSize>;
  using Inputs = Prepared<Rounding>;
  // weight = scale * byte + offset
  struct Factors {
    Products scales[kGroup / kSize], offsets[kGroup / kSize];
  };

  template <int kRows, class Source>
  static INLINE void add(const Inputs& rows, Index code_blocks, const Source& source,
                         const Factors& factors, Products* __restrict products) {
    constexpr int kSteps = kSize / 4, kParts = kCodeSteps / kSteps;
    for (Index code_block = 0; code_block < code_blocks; ++code_block) {
      const auto bytes = source(code_block);
      UNROLL for (int part = 0; part < kParts; ++part) {
        Tile<Dot, kRows> tile;
        UNROLL for (int step = part * kSteps; step < (part + 1) * kSteps; ++step) {
          tile.add_lanes(rows.inputs, rows.stride, code_block * kCodeSteps + step,
                         [&](int v) { return bytes(step, v); });
        }
        const Index block = code_block * kParts + part;
        for_each_sum<kRows>([&](int r, int v) {
          add_scaled(to_floats(Dot::widen(tile.sums[r][v])), rows.header(r, block),
                     factors.scales[block][v], factors.offsets[block][v], products[r][v]);
        });
      }
    }
  }

  static INLINE void add_expanded(const Inputs& inputs, Index rows, Index blocks,
                                  const Byte* expanded, Lookahead& ahead, const Factors& factors,
                                  Products* products) {
    // Each block's sums must leave AMX to be scaled, so it pays only for many rows of large blocks.
    if constexpr (kOnAmx<Dot> && kSize == kCodeBlock) {
      if (rows >= 12) return add_on_amx(inputs, rows, blocks, expanded, ahead, factors, products);
    }
    add_by_tiles<ScaledBlocks>(inputs, rows, blocks, expanded, ahead, factors, products);
  }

 private:
  static INLINE void add_scaled(Floats sum, const typename Rounding::Header& inputs, Floats scale,
                                Floats offset, Floats& product) {
    product = fma(sum * scale, splat(inputs.scale), fma(offset, splat(inputs.sum), product));
  }

  // While AMX multiplies a block, the vector units scale the sums of the one before.
  static NOINLINE void add_on_amx(const Inputs& inputs, Index rows, Index blocks,
                                  const Byte* expanded, Lookahead& ahead, const Factors& factors,
                                  Products* __restrict products) {
    alignas(kLineBytes) Ints sums[2][kAmxRows][kPanelVectors];
    const auto scale = [&](Index first, Index height, Index block) {
      const Inputs own = inputs.from_row(first);
      Products scales, offsets;
      __builtin_memcpy(scales, factors.scales[block], sizeof scales);
      __builtin_memcpy(offsets, factors.offsets[block], sizeof offsets);
      for (Index r = 0; r < height; ++r) {
        const auto& header = own.header(r, block);
        UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          add_scaled(to_floats(sums[block % 2][r][v]), header, scales[v], offsets[v],
                     products[first + r][v]);
        }
      }
    };
    ahead.divide(ceil_div(rows, kAmxRows));
    for_each_amx_tile({0, rows}, [&](Index row, Index height, auto tall) {
      ahead.next_share();
      for (Index block = 0; block < blocks; ++block) {
        AmxTile<Dot, tall> tile;
        tile.template add<true>(inputs.inputs + row * inputs.stride + block * kSize, inputs.stride,
                                expanded + block * kCodeSteps * kStepBytes);
        ahead.fetch(block);
        if (block > 0) scale(row, height, block - 1);
        tile.store(sums[block % 2]);
      }
      scale(row, height, blocks - 1);
    });
  }
};

// Codes that are their own levels. Those of 8 bits are stored as their dot wants signed bytes.
template <int kCodeBits>
struct OwnLevels {
  static constexpr int kBits = kCodeBits;
  using Dot = CodeDot<kBits>;
  static constexpr int kAdded = kBits == 8 ? Dot::kOffset - 128 : 0;  // to a level, in its byte

  explicit OwnLevels(const Coding&) {}
  static INLINE std::uint8_t stored(std::uint8_t code) { return code + kAdded; }
  static INLINE Bits to_bytes(Bits codes) { return codes; }
};

struct TabledLevels {
  static constexpr int kBits = 4;
  using Dot = CodeDot<8>;
  static constexpr int kAdded = Dot::kOffset;

  explicit TabledLevels(const Coding& coding) : to_bytes(coding.levels, kAdded) {}
  static INLINE std::uint8_t stored(std::uint8_t code) { return code; }
  const ByteTable to_bytes;
};

template <class Levels, Index kSize>
class Blocks : public ScaledBlocks<typename Levels::Dot, kSize>, public Levels {
  using Base = ScaledBlocks<typename Levels::Dot, kSize>;
  using Offsets = Coding::Offsets;
  using typename Base::Factors;
  using typename Base::Inputs;

 public:
  using Levels::kBits;

  Blocks(const Matrix& matrix, Index panel)
      : Levels(matrix.coding),
        coding_(matrix.coding),
        scale_size_(size_of(coding_.dtype)),
        offset_size_(coding_.offsets == Offsets::minimums ? scale_size_
                                                          : coding_.offsets == Offsets::zeros),
        outer_bytes_(coding_.dtype != Dtype::int8 ? 0
                                                  : (scale_size_ + offset_size_) * 2 * kPanelWidth),
        block_bytes_((scale_size_ + offset_size_) * kPanelWidth),
        panel_bytes_(ceil_div(matrix.inputs, kGroup) * outer_bytes_ +
                     round_up(matrix.inputs, kBlock) / kSize * block_bytes_),
        factors_(CodedPanel<kBits>(matrix, panel).all_factors() + panel * panel_bytes_) {}

  INLINE Factors factors(Range inputs) const {
    switch (coding_.dtype) {
      case Dtype::int8: return factors_in<Dtype::int8>(inputs);
      case Dtype::float16: return factors_in<Dtype::float16>(inputs);
      case Dtype::bfloat16: return factors_in<Dtype::bfloat16>(inputs);
      default: return factors_in<Dtype::float32>(inputs);
    }
  }

  static Index matrix_bytes(const Matrix& matrix) {
    return kStreams * CodedPanel<kBits>(matrix, 0).plane_bytes +
           matrix.panels * Blocks(matrix, 0).panel_bytes_;
  }

  static void pack_codes(const Matrix& matrix, Index slot, const CodedRow& row) {
    const Index lane = slot % kPanelWidth;
    const CodedPanel<kBits> panel(matrix, slot / kPanelWidth);
    for (Index i = 0; i < matrix.inputs; i += kCodeBlock) {
      std::uint8_t codes[kCodeBlock];
      for (Index j = 0; j < kCodeBlock; ++j) codes[j] = Levels::stored(row.codes[i + j]);
      Codes<kBits>::write(panel.block(i / kCodeBlock), lane, codes);
    }
    const Blocks format(matrix, slot / kPanelWidth);
    const auto copy = [&](Byte* array, const void* from, Index i, Index size) {
      for (Index j = 0; j < size; ++j) array[lane * size + j] = ((const Byte*)from)[i * size + j];
    };
    for (Index block = 0; block < matrix.inputs / kSize; ++block) {
      const Index group = block * kSize / kGroup, within = block % (kGroup / kSize);
      Byte* outer = format.group_at(group * kGroup);
      if (within == 0 && row.outer_scales) copy(outer, row.outer_scales, group, 2);
      if (within == 0 && row.outer_minimums)
        copy(outer + 2 * kPanelWidth, row.outer_minimums, group, 2);
      Byte* scales = outer + format.outer_bytes_ + within * format.block_bytes_;
      copy(scales, row.scales, block, format.scale_size_);
      copy(scales + format.scale_size_ * kPanelWidth, row.offsets, block, format.offset_size_);
    }
    matrix.scales[slot] = 1;
  }

  static void unpack(const Matrix& matrix, Index slot, Index begin, float* group) {
    const Range inputs{begin, min(begin + kGroup, matrix.inputs)};
    const Index lane = slot % kPanelWidth, v = lane / kLanes;
    const Blocks format(matrix, slot / kPanelWidth);
    constexpr int kOffset = Levels::Dot::kOffset;
    std::int8_t levels[kGroup];
    read_levels(format, CodedPanel<kBits>(matrix, slot / kPanelWidth), lane, inputs, kOffset,
                levels);
    const Factors factors = format.factors(inputs);
    for (Index i = 0; i < inputs.end - begin; ++i) {
      group[i] = factors.scales[i / kSize][v][lane % kLanes] * (levels[i] + kOffset) +
                 factors.offsets[i / kSize][v][lane % kLanes];
    }
  }

  static constexpr FormatKernels kKernels{
      kSize,      matrix_bytes, Inputs::row_bytes, nullptr,
      pack_codes, unpack,       Inputs::prepare,   multiply_coded<Blocks>};

 private:
  Byte* group_at(Index input) const {
    return factors_ + input / kGroup * (outer_bytes_ + kGroup / kSize * block_bytes_);
  }

  template <Dtype kDtype>
  INLINE Factors factors_in(Range inputs) const {
    constexpr Index kAhead = 2048;
    const auto read = [](Dtype dtype, const Byte* array, int v) {
      return load_as_floats(dtype, array + v * kLanes * size_of(dtype));
    };
    const Byte* outer = group_at(inputs.begin);
    const Byte* scales = outer + outer_bytes_;
    const Index blocks = (inputs.end - inputs.begin) / kSize;
    for (const Byte* line = outer; line < scales + blocks * block_bytes_; line += kLineBytes) {
      __builtin_prefetch(line + kAhead);
    }
    const Offsets kind = coding_.offsets;
    const float zero = coding_.zero + Levels::kAdded;
    Factors factors;
    for (Index block = 0; block < blocks; ++block, scales += block_bytes_) {
      const Byte* offsets = scales + size_of(kDtype) * kPanelWidth;
      UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        Floats scale = read(kDtype, scales, v);
        if (kDtype == Dtype::int8) scale *= read(Dtype::float16, outer, v);
        Floats offset = scale * -zero;
        if (kind == Offsets::zeros) {
          offset -= scale * read(Dtype::uint8, offsets, v);
        } else if (kind == Offsets::minimums) {
          Floats minimum = read(kDtype, offsets, v);
          if (kDtype == Dtype::int8) minimum *= read(Dtype::float16, outer + 2 * kPanelWidth, v);
          offset -= minimum;
        }
        factors.scales[block][v] = scale, factors.offsets[block][v] = offset;
      }
    }
    return factors;
  }

  const Coding& coding_;
  const Index scale_size_, offset_size_, outer_bytes_, block_bytes_, panel_bytes_;
  Byte* const factors_;
};
