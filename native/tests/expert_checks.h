// The checks of experts. checks.cpp includes this after its own helpers.
#pragma once

// A row holds the input, and then the experts' scores.
void check_experts(Target target, Index width, Index inner, Index experts, Index count,
                   bool normalized) {
  const Table x = random_table(23, width + experts);
  const Table ups = random_table(experts * 2 * inner, width, 0.5 / std::sqrt(width));
  const Table downs = random_table(experts * width, inner, 0.5 / std::sqrt(inner));
  const std::vector<float> scales = random_vector(normalized ? experts : 0);
  const auto up = target.matrix({inner, width, true, experts});
  const auto down = target.matrix({width, inner, false, experts});
  up->pack(0, ups.source(), 1), down->pack(0, downs.source(), 1);
  const auto build = [&](Program& program, View in) {
    const View out = fresh(program, width), own{in.buffer, 0, width};
    const Routing routing{{in.buffer, width, experts}, count, normalized, scales};
    program.add_experts(out, own, routing, up, Activation::silu, down, own);
    return out;
  };

  Table sums{x.rows, width};
  for (Index row = 0; row < x.rows; ++row) {
    const float *input = &x.values[row * x.columns], *scores = input + width;
    std::copy_n(input, width, &sums.at(row, 0));
    std::vector<Index> order(experts);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(),
                     [&](Index a, Index b) { return scores[a] > scores[b]; });
    double total = 0;
    for (Index i = 0; i < (normalized ? count : experts); ++i) total += std::exp(scores[order[i]]);
    order.resize(count);
    for (Index expert : order) {
      const double share = std::exp(scores[expert]) / total * (normalized ? scales[expert] : 1);
      const auto product = [&](Index output) {
        return std::inner_product(input, input + width,
                                  &ups.values[(expert * 2 * inner + output) * width], 0.0);
      };
      for (Index j = 0; j < inner; ++j) {
        const double gate = product(j), y = share * gate * sigmoid(gate) * product(inner + j);
        for (Index i = 0; i < width; ++i) sums.at(row, i) += y * downs.at(expert * width + i, j);
      }
    }
  }
  const auto expected = [&](Index row, Index column) { return sums.at(row, column); };
  const double rounding = target.format == Format::int4 ? 0.25 : 0.06;
  compare(target, std::to_string(experts) + " experts", x, build, expected,
          target.by_precision(1e-5, 0.01, rounding));
}

void check_experts(Target target) {
  check_experts(target, 40, 33, 1, 1, false);
  check_experts(target, 37, 50, 5, 2, true);
  check_experts(target, 70, 9, 19, 7, false);
}
