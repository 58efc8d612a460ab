// The checks of recurrent layers. checks.cpp includes this after its own helpers.
#pragma once

void check_convolution(Target target, Index channels, Index taps) {
  const Table x = random_table(20, channels), weights = random_table(channels, taps);
  const std::vector<float> bias = random_vector(channels);
  const auto build = [&](Program& program, View in) {
    const View out = fresh(program, channels);
    program.add_convolution(out, in, weights.values, bias, Activation::relu);
    return out;
  };
  const auto expected = [&](Index row, Index column) {
    double sum = bias[column];
    for (Index back = 0; back < taps && back <= row; ++back) {
      sum += x.at(row - back, column) * weights.at(column, taps - 1 - back);
    }
    return std::max(0.0, sum);
  };
  compare(target, "convolution of " + std::to_string(channels), x, build, expected, 5e-6);
}

// Two heads of values share one of keys. A row holds queries, keys, values, decays and rates.
void check_delta_rule(Target target, Index key_width, Index value_width) {
  const Index values = 2 * key_width, decays = values + 2 * value_width, rates = decays + 2;
  const Table x = random_table(20, rates + 2, 0.25);
  const std::vector<float> speeds{0.1f, 0.7f};
  const auto build = [&](Program& program, View in) {
    const auto part = [&](Index offset, Index width) { return View{in.buffer, offset, width}; };
    const View out = fresh(program, 2 * value_width);
    program.add_delta_rule(out, part(0, key_width), part(key_width, key_width),
                           part(values, out.width), key_width, part(decays, 2), part(rates, 2),
                           speeds);
    return out;
  };
  Table outputs{x.rows, 2 * value_width};
  for (Index column = 0; column < outputs.columns; ++column) {
    const Index head = column / value_width;
    std::vector<double> state(key_width);
    for (Index row = 0; row < x.rows; ++row) {
      const float *query = &x.values[row * x.columns], *key = query + key_width;
      for (double& each : state)
        each *= std::pow(1 + std::exp(x.at(row, decays + head)), -speeds[head]);
      const double error =
          x.at(row, values + column) - std::inner_product(key, key + key_width, state.begin(), 0.0);
      for (Index i = 0; i < key_width; ++i)
        state[i] += key[i] * error * sigmoid(x.at(row, rates + head));
      outputs.at(row, column) = std::inner_product(query, query + key_width, state.begin(), 0.0);
    }
  }
  const auto expected = [&](Index row, Index column) { return outputs.at(row, column); };
  compare(target, "delta rule of " + std::to_string(value_width), x, build, expected, 5e-6);
}
