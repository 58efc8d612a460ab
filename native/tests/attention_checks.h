// The checks of attention. checks.cpp includes this after its own helpers.
#pragma once

// Attention in plain loops. A row of `x` holds queries, keys and values.
struct Heads {
  const Table& x;
  Index heads, kv_heads, width;
  std::function<double(Index head, Index row, Index key, double score)> adjust = {};
  std::vector<float> sinks = {};

  Index keys() const { return heads * width; }
  Index values() const { return keys() + kv_heads * width; }
  float scale() const { return 1 / std::sqrt(width); }

  // `seen` gives the keys of each row.
  Table attend(Index rows, const std::function<Range(Index)>& seen) const {
    Table output{rows, keys()};
    for (Index row = 0; row < rows; ++row) {
      for (Index head = 0; head < heads; ++head) {
        const Index own = head * width, shared = head / (heads / kv_heads) * width;
        std::vector<double> sums(width);
        double total = sinks.empty() ? 0 : std::exp(sinks[head]);
        for (auto [key, end] = seen(row); key < end; ++key) {
          const float* query = &x.values[row * x.columns + own];
          const float* other = &x.values[key * x.columns + keys() + shared];
          const double score = std::inner_product(query, query + width, other, 0.0) * scale();
          const double weight = std::exp(adjust ? adjust(head, row, key, score) : score);
          total += weight;
          for (Index i = 0; i < width; ++i) sums[i] += weight * x.at(key, values() + shared + i);
        }
        for (Index i = 0; i < width; ++i) output.at(row, own + i) = sums[i] / total;
      }
    }
    return output;
  }
};

void check_attention(Target target, bool causal) {
  // Rows, heads, heads of keys, a head's width, the window, and the bias's reach.
  const Index shapes[][6] = {{1, 1, 1, 2, 0, 0},    {33, 2, 2, 64, 0, 5},  {70, 6, 2, 20, 0, 90},
                             {99, 3, 1, 33, 5, 0},  {80, 1, 1, 96, 40, 7}, {9, 40, 1, 8, 0, 0},
                             {64, 2, 1, 16, 32, 0}, {530, 1, 1, 8, 0, 0},  {600, 2, 1, 8, 290, 0}};
  for (const auto& shape : shapes) {
    const Index rows = shape[0], width = shape[3], window = shape[4], reach = shape[5];
    const Table x = random_table(rows, (shape[1] + 2 * shape[2]) * width);
    const Table bias = random_table(shape[1], 2 * reach + 1);
    const float cap = rows % 3 ? 0 : 1.5;
    const auto adjust = [&](Index head, Index row, Index key, double score) {
      if (reach) score += bias.at(head, reach + std::clamp(key - row, -reach, reach));
      return cap ? cap * std::tanh(score / cap) : score;
    };
    const Heads h{x, shape[1], shape[2], width, adjust, random_vector(rows % 2 * shape[1])};
    const auto build = [&](Program& program, View in) {
      const Index shared = h.values() - h.keys();
      const View out = fresh(program, h.keys()), q{in.buffer, 0, h.keys()};
      const View k{in.buffer, h.keys(), shared}, v{in.buffer, h.values(), shared};
      const Scoring scoring{width, h.scale(), reach ? bias.values : std::vector<float>(), cap,
                            h.sinks};
      if (!causal) {
        program.add_full_attention(out, q, k, v, scoring, window, window / 2);
      } else if (rows % 5) {
        program.add_causal_attention(out, q, k, v, scoring, window);
      } else {
        const View unused = fresh(program, q.width);
        const Index owner = program.add_causal_attention(unused, q, k, v, {width, 1}, window);
        program.add_shared_attention(out, q, scoring, owner);
      }
      return out;
    };
    const Table attended = h.attend(rows, [&](Index row) {
      const Index first = window ? std::max<Index>(0, row + 1 - window) : 0;
      if (causal) return Range{first, row + 1};
      return Range{first, window ? std::min(rows, row + 1 + window / 2) : rows};
    });
    const auto expected = [&](Index row, Index column) { return attended.at(row, column); };
    compare(target,
            (causal ? "causal attention over " : "full attention over ") + std::to_string(rows), x,
            build, expected, target.by_precision(5e-6, 5e-3, causal ? 3e-2 : 5e-3), causal);
  }
}

// A row ends with its scores as a query, and then as a key.
void check_relative_scores(Target target) {
  constexpr Index kRows = 70, kHeads = 2, kWidth = 12, kColumns = 3, kReach = 2;
  constexpr Index kOwn = kHeads * kWidth, kByQuery = 3 * kOwn, kScores = kHeads * kColumns;
  const std::vector<std::int32_t> buckets{2, 0, 1, 1, 0};
  const Table x = random_table(kRows, kByQuery + 2 * kScores);
  const auto adjust = [&](Index head, Index row, Index key, double score) {
    const Index bucket = buckets[kReach + std::clamp(key - row, -kReach, kReach)];
    const Index column = kByQuery + head * kColumns + bucket;
    return score + (x.at(row, column) + x.at(key, column + kScores)) / std::sqrt(kWidth);
  };
  const Heads h{x, kHeads, kHeads, kWidth, adjust};
  const auto build = [&](Program& program, View in) {
    const auto part = [&](Index offset, Index width) { return View{in.buffer, offset, width}; };
    const View out = fresh(program, kOwn);
    const RelativeScores relative{part(kByQuery, kScores), part(kByQuery + kScores, kScores),
                                  buckets};
    program.add_full_attention(out, part(0, kOwn), part(kOwn, kOwn), part(2 * kOwn, kOwn),
                               {kWidth, h.scale()}, 0, 0, relative);
    return out;
  };
  const Table attended = h.attend(kRows, [](Index) { return Range{0, kRows}; });
  const auto expected = [&](Index row, Index column) { return attended.at(row, column); };
  compare(target, "relative scores", x, build, expected, target.by_precision(5e-6, 5e-3, 5e-3),
          false);
}

// Queries, keys and values of one head, eight wide.
void check_one_head(Target target, const std::string& what, const Table& x, double tolerance) {
  const Heads h{x, 1, 1, 8};
  const auto build = [&](Program& program, View in) {
    const View out = fresh(program, 8);
    program.add_causal_attention(out, {in.buffer, 0, 8}, {in.buffer, 8, 8}, {in.buffer, 16, 8},
                                 {8, h.scale()}, 0);
    return out;
  };
  const Table attended = h.attend(x.rows, [](Index row) { return Range{0, row + 1}; });
  const auto expected = [&](Index row, Index column) { return attended.at(row, column); };
  compare(target, what, x, build, expected, tolerance, false);
}

// What would break fixed point: sums as large as they can be, and weights far below the heaviest.
void check_attention_range(Target target) {
  Table x{700, 24};
  for (Index row = 0; row < x.rows; ++row) {
    for (Index i = 16; i < 24; ++i) x.at(row, i) = (i % 2 ? 255 : -255) / 128.f;
  }
  check_one_head(target, "even attention", x, target.by_precision(5e-5, 5e-5, 2e-3));

  // The first key outweighs each other one 80,000 times. Only its own group may be lost.
  for (Index row = 0; row < x.rows; ++row) x.at(row, 0) = 4;
  x.at(0, 8) = 8;
  check_one_head(target, "attention with a sink", x, target.by_precision(1e-4, 7e-3, 7e-3));
}

// An encoder caches the first `length` rows in pages full of NaNs. All rows attend to them.
void check_cross_attention(Target target, Index length, Index width) {
  constexpr Index kRows = 64, kHeads = 3;
  Table x = random_table(kRows, 3 * kHeads * width);
  x.values.resize(++x.rows * x.columns, NAN);
  const Heads h{x, kHeads, kHeads, width};
  Program encoder = target.program({2, kRows, kRows});
  Program decoder = target.program({2, kRows, kRows});
  const View source = fresh(encoder, x.columns), in = fresh(decoder, x.columns);
  const View out = fresh(decoder, h.keys());
  encoder.add_embed(source, x.source(), Lookup::token, std::nullopt);
  encoder.add_write_kv({source.buffer, h.keys(), h.keys()}, {source.buffer, h.values(), h.keys()},
                       width);
  decoder.add_embed(in, x.source(), Lookup::token, std::nullopt);
  decoder.add_cross_attention(out, {in.buffer, 0, h.keys()}, width, h.scale());
  const Caches caches = caches_for(decoder, 2);
  encoder.finish(std::nullopt, caches), decoder.finish(out, caches);

  std::vector<std::int32_t> all(kRows);
  std::iota(all.begin(), all.end(), 0);
  encoder.run({{std::vector<std::int32_t>(kRows, kRows), 0, {1, 0}, 0}});
  encoder.run({{{all.begin(), all.begin() + length}, 0, {1, 0}, 0}});
  const auto [rows, count] = decoder.run({{all, 0, {}, kRows, {}, {1, 0}, length}});
  const Table expected = h.attend(kRows, [&](Index) { return Range{0, length}; });
  Index wrong = kRows - count;
  for (Index row = 0; row < count; ++row) {
    for (Index column = 0; column < out.width; ++column) {
      const double error = rows.data[row * rows.stride + column] - expected.at(row, column);
      wrong += !(std::abs(error) <= target.by_precision(5e-6, 5e-3, 3e-2));
    }
  }
  check(wrong == 0, "cross-attention over " + std::to_string(length) + " is wrong");
}
