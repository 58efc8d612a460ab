// The checks of linear layers, in every format. checks.cpp includes this after its own helpers.
#pragma once

double activate(Activation activation, double x) {
  switch (activation) {
    case Activation::none: return x;
    case Activation::relu: return std::max(x, 0.0);
    case Activation::gelu: return x / 2 * (1 + std::erf(x / std::sqrt(2)));
    case Activation::silu: return x / (1 + std::exp(-x));
    case Activation::tanh: return std::tanh(x);
    default: return x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
  }
}

double dot(const Table& a, Index a_row, const Table& b, Index b_row) {
  double sum = 0;
  for (Index i = 0; i < a.columns; ++i) sum += double(a.at(a_row, i)) * b.at(b_row, i);
  return sum;
}

// What the weights became, as an embedding that is tied to them would see it.
Table unpacked(const PackedMatrix& matrix) {
  Table table{matrix.shape.outputs, matrix.shape.inputs};
  for (Index row = 0; row < table.rows; ++row) matrix.unpack(row, &table.at(row, 0));
  return table;
}

Build plain_layer(std::shared_ptr<PackedMatrix> matrix) {
  return [=](Program& program, View in) {
    const View out = fresh(program, matrix->shape.outputs);
    program.add_linear(out, in, matrix, Activation::none, std::nullopt);
    return out;
  };
}

// How far the weights moved, as a share of their size. Padding takes some of the error away.
void check_rounding(Target target, const Table& exact, const Table& rounded) {
  const double most[] = {1e-6, 0.004, 0.016, 0.04, 0.11};
  double errors = 0, squares = 0;
  for (std::size_t i = 0; i < exact.values.size(); ++i) {
    errors += std::pow(rounded.values[i] - exact.values[i], 2);
    squares += std::pow(exact.values[i], 2);
  }
  const double share = std::sqrt(errors / squares);
  check(share <= most[int(target.format)], "weights are rounded by " + std::to_string(share));
}

// Products are compared with those of the weights as they were rounded, so that a slip can't hide
// in the error of four bits.
void check_linear(Target target) {
  const Index shapes[][3] = {{1, 1, 1},    {2, 63, 33},   {9, 64, 15},  {17, 65, 31},
                             {5, 257, 70}, {13, 600, 7},  {3, 512, 32}, {8, 100, 1},
                             {6, 3, 129},  {300, 70, 18}, {49, 448, 40}};
  int variant = 0;
  for (const auto& shape : shapes) {
    const Index rows = shape[0], inputs = shape[1], outputs = shape[2];
    const auto activation = Activation(++variant % 6);
    const bool gated = variant % 2, biased = variant % 3, adjusted = variant % 4 < 2;
    const bool residual = variant % 7 < 4;
    const Index all = outputs * (1 + gated), cut = all / 3;
    const float scale = std::exp2(-std::round(std::log2(inputs) / 2));  // outputs near 1 in size
    const Table x = random_table(rows, inputs), added = random_table(rows + 1, outputs);
    const Table w = random_table(all, inputs, scale);
    const std::vector<float> bias = random_table(1, all, biased).values;

    PackedMatrix::Adjustments adjustments;
    if (adjusted) {
      if (variant % 4) adjustments.center = random_table(1, inputs, scale / 4).values;
      for (float value : random_vector(inputs)) adjustments.spread.push_back(1 + value / 8);
    }
    const auto matrix = target.matrix({outputs, inputs, gated}, adjustments);
    const auto ungated = target.matrix({all, inputs, false}, adjustments);
    Source first = w.source(), second = w.source();
    first.rows = cut, second.rows -= cut, second.data = &w.values[cut * inputs];
    matrix->pack(cut, second, 2), matrix->pack(0, first, 1), ungated->pack(0, w.source(), 1);
    matrix->set_bias(0, bias);
    const Table rounded = unpacked(*ungated);
    if (all * inputs > 1000) check_rounding(target, w, rounded);

    // The sequence's adapter changes the outputs from `cut` on. Another's must change none.
    const bool adapted = variant % 5 < 3;
    const Index rank = 1 + 2 * variant;
    const Table down = random_table(rank, inputs, scale), up = random_table(rank, all - cut, 0.125);
    std::vector<Update> updates{{2, 0, down.source(), up.source()}};
    if (adapted) updates.push_back({1, cut, down.source(), up.source()});

    const auto build = [&](Program& program, View in) {
      const View summand = fresh(program, outputs), out = fresh(program, outputs);
      program.add_embed(summand, added.source(), Lookup::token, std::nullopt);
      program.add_linear(out, in, matrix, activation,
                         residual ? std::optional(summand) : std::nullopt, updates);
      return out;
    };
    const auto expected = [&](Index row, Index column) {
      const auto affine = [&](Index i) {
        double sum = dot(x, row, rounded, i) + bias[i];
        for (Index r = 0; adapted && i >= cut && r < rank; ++r) {
          sum += dot(x, row, down, r) * up.at(r, i - cut);
        }
        return sum;
      };
      return activate(activation, affine(column)) * (gated ? affine(outputs + column) : 1) +
             (residual ? added.at(row, column) : 0);
    };
    // Rounding the inputs to 8 bits leaves an error of about 0.01 in outputs of this size.
    const double tolerance = target.by_precision(5e-6, adjusted ? 0.02 : 5e-6, 0.07);
    compare(target, "linear " + std::to_string(variant), x, build, expected,
            tolerance * (gated ? 4 : 1));
  }
}

// The Hadamard transform turns a spike into values that are all at full scale, and a spike at the
// same place in the weights lines up with them: the largest sums that there can be.
void check_largest_sums(Target target) {
  constexpr Index kInputs = 320;
  Table x{3 * kBlock, kInputs};
  for (Index i = 0; i < kBlock; ++i) {
    for (Index block = 0; block < kInputs; block += kBlock) {
      x.at(i, block + i) = 1, x.at(kBlock + i, block + i) = -1;
      x.at(2 * kBlock + i, block + i) = x.at(2 * kBlock + i, block + (i ^ 2)) = 1;
    }
  }
  const auto matrix = target.matrix({x.rows, kInputs, false});
  matrix->pack(0, x.source(), 1);
  const Table w = target.format > Format::int8 ? unpacked(*matrix) : x;
  const auto expected = [&](Index row, Index column) { return dot(x, row, w, column); };
  compare(target, "the largest sums", x, plain_layer(matrix), expected,
          target.by_precision(0, 0, 0.15), false);
}

// An array of small whole numbers, times a unit, in any of the types.
struct Numbers {
  Table table;
  std::vector<Byte> bytes;
  Dtype dtype;

  Numbers(Index rows, Index columns, Dtype dtype, int least, int most, float unit = 1)
      : table{rows, columns}, bytes(rows * columns * size_of(dtype)), dtype(dtype) {
    for (Index i = 0; i < rows * columns; ++i) {
      const bool is_extreme = i / columns < 2;  // which makes the largest sums
      const int number = is_extreme ? (i / columns ? least : most)
                                    : std::uniform_int_distribution<int>(least, most)(generator);
      const float value = table.values[i] = number * unit;
      std::uint32_t bits;
      std::memcpy(&bits, &value, 4);
      if (dtype == Dtype::float16) {
        bits = number ? (bits >> 16 & 0x8000) | (((bits & 0x7fffffff) >> 13) - (112 << 10)) : 0;
      } else if (dtype != Dtype::float32) {
        bits = dtype == Dtype::bfloat16 ? bits >> 16 : number;
      }
      std::memcpy(&bytes[i * size_of(dtype)], &bits, size_of(dtype));
    }
  }
  Source source() const {
    return {bytes.data(), dtype, table.rows, table.columns, table.columns, 1};
  }
};

// Each block of the inputs reaches 127/64, so that rounding loses nothing, and products are exact.
void check_block_format(const Kernels& kernels, Format format, int bits, Coding coding,
                        Index inputs, bool reordered) {
  constexpr Index kRows = 19, kOutputs = 37;
  using Offsets = Coding::Offsets;
  const Index block = kernels.formats[int(format)].block, blocks = inputs / block;
  const bool has_outer = coding.dtype == Dtype::int8;
  const Numbers codes(kOutputs, inputs, Dtype::uint8, 0, (1 << bits) - 1);
  const Numbers scales(kOutputs, blocks, coding.dtype, -31, 31, has_outer ? 1 : 0x1p-10f);
  const Numbers minimums(kOutputs, blocks, coding.dtype, 0, 63, has_outer ? 1 : 0x1p-8f);
  const Numbers zeros(kOutputs, blocks, Dtype::uint8, 0, (1 << bits) - 1);
  const Numbers outer(kOutputs, inputs / kGroup, Dtype::float16, 1, 3, 0x1p-11f);
  const Numbers outer_minimums(kOutputs, inputs / kGroup, Dtype::float16, 1, 3, 0x1p-9f);
  std::vector<std::int32_t> order(inputs);
  std::iota(order.begin(), order.end(), 0);
  if (reordered) std::shuffle(order.begin(), order.end(), generator);
  for (std::int8_t& level : coding.levels) level = generator();

  CodedRows rows{codes.source(), scales.source(), {}, {}, {}};
  if (coding.offsets == Offsets::zeros) rows.offsets = zeros.source();
  if (coding.offsets == Offsets::minimums) rows.offsets = minimums.source();
  if (has_outer) rows.outer_scales = outer.source();
  if (has_outer && coding.offsets == Offsets::minimums)
    rows.outer_minimums = outer_minimums.source();
  PackedMatrix::Adjustments adjustments;
  if (reordered) adjustments.order = order;
  const auto matrix = std::make_shared<PackedMatrix>(kernels, std::make_shared<Arena>(), format,
                                                     PackedMatrix::Shape{kOutputs, inputs, false},
                                                     adjustments, coding);
  matrix->pack(0, rows, 2);

  Table w{kOutputs, inputs}, x{kRows, inputs};
  const Numbers numbers(kRows, inputs, Dtype::float32, -127, 127, 1 / 64.f);
  for (Index i = 0; i < inputs; ++i) {
    for (Index row = 0; row < kRows; ++row) {
      x.at(row, order[i]) = i % block || row < 2 ? numbers.table.at(row, i) : 127 / 64.f;
    }
    for (Index row = 0; row < kOutputs; ++row) {
      const auto by_block = [&](const Numbers& inner, const Numbers& factor) {
        return inner.table.at(row, i / block) * (has_outer ? factor.table.at(row, i / kGroup) : 1);
      };
      float level = codes.table.at(row, i);
      if (format == Format::table4) level = coding.levels[int(level)];
      if (coding.offsets == Offsets::zeros) level -= zeros.table.at(row, i / block);
      w.at(row, order[i]) =
          by_block(scales, outer) * (level - coding.zero) -
          (coding.offsets == Offsets::minimums) * by_block(minimums, outer_minimums);
    }
  }
  const std::string what = "format " + std::to_string(int(format)) + " with scales of type " +
                           std::to_string(int(coding.dtype));
  check(unpacked(*matrix).values == w.values, what + " changes the weights");
  const auto expected = [&](Index row, Index column) { return dot(x, row, w, column); };
  compare({kernels, Format::bf16}, what, x, plain_layer(matrix), expected, 2e-3);
}

void check_blocks(const Kernels& kernels) {
  const std::pair<Format, int> formats[] = {{Format::codes4, 4},      {Format::codes4_by16, 4},
                                            {Format::table4, 4},      {Format::codes5, 5},
                                            {Format::codes6_by16, 6}, {Format::codes8, 8}};
  int variant = 0;
  for (const auto& [format, bits] : formats) {
    for (Dtype dtype : {Dtype::int8, Dtype::float16, Dtype::bfloat16, Dtype::float32}) {
      const auto offsets = Coding::Offsets(++variant % 3);
      const int zero = format == Format::table4 || variant % 5 < 2 ? 0 : 1 << (bits - 1);
      const Index inputs = dtype == Dtype::int8 ? 512 : 32 * (1 + variant % 11);
      check_block_format(kernels, format, bits, {dtype, offsets, zero, {}}, inputs,
                         variant % 7 < 2);
    }
  }
}
