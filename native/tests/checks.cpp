// Checks every kernel that this CPU can run against plain loops in double precision. It needs no
// Python, so that it can be cross-compiled and run under an emulator or a sanitizer.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <string>
#include <thread>

#include "../dispatch.h"
#include "../program.h"

namespace inferry::tables {
extern const Kernels amx_model;
}

using namespace inferry;

namespace {

std::mt19937 generator(1);
int checks = 0, failures = 0;
std::string subject;

void check(bool holds, const std::string& what) {
  ++checks;
  if (!holds && ++failures <= 20) std::printf("FAILED %s: %s\n", subject.c_str(), what.c_str());
}

struct Table {
  Index rows, columns;
  std::vector<float> values = std::vector<float>(rows * columns);

  float& at(Index row, Index column) { return values[row * columns + column]; }
  float at(Index row, Index column) const { return values[row * columns + column]; }
  Source source() const { return {values.data(), Dtype::float32, rows, columns, columns, 1}; }
};

// The values are exact in bfloat16, so that an embedding passes them on unchanged.
Table random_table(Index rows, Index columns, float scale = 1) {
  Table table{rows, columns};
  std::uniform_int_distribution<int> integer(-255, 255);
  for (float& value : table.values) value = integer(generator) / 128.f * scale;
  return table;
}

std::vector<float> random_vector(Index size) { return random_table(1, size).values; }

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

struct Target {
  const Kernels& kernels;
  Format format;  // one that is packed from floats

  Program program(Program::Limits limits) const {
    const Width width = format == Format::fp32   ? Width::fp32
                        : format == Format::int8 ? Width::int8
                                                 : Width::bf16;
    return Program(kernels, std::make_shared<Arena>(), width, limits);
  }
  std::shared_ptr<PackedMatrix> matrix(PackedMatrix::Shape shape,
                                       const PackedMatrix::Adjustments& adjustments = {}) const {
    return std::make_shared<PackedMatrix>(kernels, std::make_shared<Arena>(), format, shape,
                                          adjustments);
  }
  double by_precision(double fp32, double bf16, double integers) const {
    return format == Format::fp32 ? fp32 : format == Format::bf16 ? bf16 : integers;
  }
};

using Build = std::function<View(Program&, View)>;
using Expected = std::function<double(Index row, Index column)>;

View fresh(Program& program, Index width) { return {program.add_buffer(width), 0, width}; }

// `slack` is added to the size of each page.
Caches caches_for(const Program& program, Index pages, Index slack = 0) {
  Caches caches;
  for (Group group : {Group::full, Group::window, Group::state}) {
    caches[group] = std::make_shared<Cache>(pages, program.page_bytes(group) + slack);
  }
  return caches;
}

// Runs one sequence, whose token i has row i of `input` as its embedding, in chunks. Its pages are
// out of order, and another sequence has left NaNs in them.
Table run(Target target, const Table& input, const Build& build, Index chunk, Index threads) {
  const Index pages = ceil_div(input.rows, kPageTokens), room = pages * kPageTokens;
  Table table = input;
  table.values.resize(++table.rows * table.columns, NAN);
  Program program = target.program({threads, room, room});
  const View x = fresh(program, input.columns);
  program.add_embed(x, table.source(), Lookup::token, std::nullopt);
  const View y = build(program, x);
  program.finish(y, caches_for(program, pages));

  std::vector<std::int32_t> order(pages);
  std::iota(order.rbegin(), order.rend(), 0);
  const auto feed = [&](const std::vector<std::int32_t>& tokens, Index position) {
    const Index count = tokens.size();
    Feed own{tokens, position, order, count, {}, {}, 0, order, 0, {{count, 0}}};
    own.adapter = 1;
    return program.run({own});
  };
  feed(std::vector<std::int32_t>(room, input.rows), 0);
  Table output{input.rows, y.width};
  for (Index begin = 0; begin < input.rows; begin += chunk) {
    std::vector<std::int32_t> tokens(std::min(chunk, input.rows - begin));
    std::iota(tokens.begin(), tokens.end(), begin);
    const auto [rows, count] = feed(tokens, begin);
    for (Index i = 0; i < count; ++i) {
      std::copy_n(rows.data + i * rows.stride, y.width, &output.at(begin + i, 0));
    }
  }
  return output;
}

void compare(Target target, const std::string& what, const Table& input, const Build& build,
             const Expected& expected, double tolerance, bool in_chunks = true) {
  const Table whole = run(target, input, build, input.rows, 1);
  Index wrong = 0;
  for (Index row = 0; row < whole.rows; ++row) {
    for (Index column = 0; column < whole.columns; ++column) {
      wrong += !(std::abs(whole.at(row, column) - expected(row, column)) <= tolerance);
    }
  }
  check(wrong == 0, what + " has " + std::to_string(wrong) + " wrong values");
  for (const auto& [chunk, threads] : {std::pair<Index, Index>{1, 2}, {7, 3}, {input.rows, 2}}) {
    check(run(target, input, build, in_chunks ? chunk : input.rows, threads).values == whole.values,
          what + " differs in chunks of " + std::to_string(chunk));
  }
}

#include "attention_checks.h"
#include "expert_checks.h"
#include "guard_checks.h"
#include "linear_checks.h"
#include "recurrent_checks.h"

void check_norm(Target target, Index run, bool centered) {
  const Table x = random_table(5, 3 * run);
  const std::vector<float> weight = random_vector(run), bias = random_vector(centered ? run : 0);
  const auto build = [&](Program& program, View in) {
    const View out = fresh(program, in.width);
    program.add_norm(out, in, weight, bias, 0.01f, centered);
    return out;
  };
  const auto expected = [&](Index row, Index column) {
    const float* values = &x.values[row * x.columns + column / run * run];
    const double mean = centered ? std::accumulate(values, values + run, 0.0) / run : 0;
    double variance = 0;
    for (Index i = 0; i < run; ++i) variance += (values[i] - mean) * (values[i] - mean) / run;
    return (x.at(row, column) - mean) / std::sqrt(variance + 0.01) * weight[column % run] +
           (centered ? bias[column % run] : 0);
  };
  compare(target, "norm of " + std::to_string(run), x, build, expected, 5e-6);
}

void check_rotary(Target target, Index pairs, Index width, bool interleaved) {
  const Table x = random_table(40, 2 * width);
  const std::vector<float> frequencies = random_vector(pairs);
  const auto build = [&](Program& program, View in) {
    const View angles = fresh(program, 2 * pairs), out = fresh(program, in.width);
    program.add_angles(angles, frequencies, 1.5);
    program.add_rotary(out, in, angles, width, interleaved);
    return out;
  };
  const auto expected = [&](Index row, Index column) -> double {
    const Index i = column % width, gap = interleaved ? 1 : pairs;
    if (i >= 2 * pairs) return x.at(row, column);
    const bool first = interleaved ? i % 2 == 0 : i < pairs;
    const double angle = double(row) * frequencies[interleaved ? i / 2 : i % pairs];
    const double other = first ? -x.at(row, column + gap) : x.at(row, column - gap);
    return 1.5 * (x.at(row, column) * std::cos(angle) + other * std::sin(angle));
  };
  compare(target, "rotary of " + std::to_string(pairs), x, build, expected, 2e-6);
}

// Of two halves, and then of a column and that, capped.
void check_product(Target target, Index width) {
  const Table x = random_table(5, 2 * width, 2);
  const auto build = [&](Program& program, View in) {
    const View both = fresh(program, width), out = fresh(program, width);
    program.add_product(both, {in.buffer, 0, width}, {in.buffer, width, width}, Activation::relu);
    program.add_product(out, {in.buffer, 0, 1}, both, Activation::sigmoid);
    program.add_soft_cap(out, 3);
    return out;
  };
  const auto expected = [&](Index row, Index column) {
    const double both = std::max(0.f, x.at(row, column)) * x.at(row, width + column);
    return 3 * std::tanh(both * sigmoid(x.at(row, 0)) / 3);
  };
  compare(target, "product of " + std::to_string(width), x, build, expected, 5e-6);
}

void check_conversions(const Kernels& kernels) {
  std::vector<std::uint16_t> halves(1 << 16);
  std::iota(halves.begin(), halves.end(), 0);
  std::vector<float> floats(halves.size());
  kernels.read_row({halves.data(), Dtype::float16, 1, Index(halves.size()), 0, 1}, 0,
                   floats.data());
  Index wrong = 0;
  for (int half : halves) {
    const int exponent = half >> 10 & 31, fraction = half & 1023;
    double value = std::ldexp(exponent ? 1024 + fraction : 2 * fraction, exponent - 25);
    if (exponent == 31) value = fraction ? NAN : INFINITY;
    wrong += std::isnan(value) ? !std::isnan(floats[half])
                               : floats[half] != (half >> 15 ? -value : value);
  }
  check(wrong == 0, "float16 is widened wrongly");

  const float near_one[] = {1 + 0x1p-8f, 1 + 0x3p-8f,
                            1 + 0x1.1p-8f};  // two ties, and just past one
  std::uint16_t rounded[3];
  kernels.round_to_bfloat16(near_one, 3, rounded);
  kernels.read_row({rounded, Dtype::bfloat16, 1, 2, 0, 2}, 0, floats.data());
  check(rounded[1] == 0x3f82 && floats[0] == 1 && floats[1] == 1 + 0x1p-7f,
        "bfloat16 is rounded wrongly");
}

// Sorts the tokens, cuts the list three ways, and sees that each draw lands where it should.
void check_draw(const Kernels& kernels, Index count, Draw draw) {
  std::normal_distribution<float> normal(0, 2);
  std::vector<float> logits(count), scratch(round_up(count, kBlock));
  for (float& logit : logits) logit = normal(generator);
  std::vector<Index> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](Index a, Index b) { return logits[a] > logits[b]; });
  check(kernels.draw({0, 0, 1, 0, 0.5}, logits.data(), count, scratch.data()) == order[0],
        "greedy");

  if (draw.top_k) order.resize(std::min<Index>(count, draw.top_k));
  const auto weight = [&](Index i) {
    return std::exp((logits[i] - logits[order[0]]) / draw.temperature);
  };
  double whole = 0, kept = 0;
  for (Index i : order) whole += weight(i);
  std::vector<double> weights(count);
  for (Index i : order) {
    if (kept < draw.top_p * whole && weight(i) >= draw.min_p) kept += weights[i] = weight(i);
  }
  double below = 0;
  for (Index i = 0; i < count; below += weights[i++]) {
    if (weights[i] < 1e-3 * kept) continue;
    draw.uniform = (below + weights[i] / 2) / kept;
    check(kernels.draw(draw, logits.data(), count, scratch.data()) == i, "a draw went astray");
  }
  logits[count / 2] = NAN;
  check(kernels.draw(draw, logits.data(), count, scratch.data()) == -1, "a NaN went unnoticed");
}

// Two callers take turns, with teams of changing size.
void check_pool() {
  std::atomic<int> wrong{0};
  const auto caller = [&] {
    for (Index round = 0; round < 2000; ++round) {
      Team team(1 + round % 5);
      std::vector<int> runs(round % 23);
      team.for_each(runs.size(),
                    [&](Index task, Index thread) { runs[task] += thread < team.size(); });
      wrong += runs.size() - std::count(runs.begin(), runs.end(), 1);
    }
  };
  std::thread other(caller);
  caller();
  other.join();
  check(wrong == 0, "a task didn't run exactly once, on its team");
}

// This would hang if packing weights waited for its turn.
void check_loading_beside_a_step(const Kernels& kernels) {
  const Table table = random_table(100, 8);
  Program program = Target{kernels, Format::fp32}.program({2, 1, 1});
  {
    const Team step(2);
    std::thread([&] {
      program.add_embed(fresh(program, 8), table.source(), Lookup::token, std::nullopt);
    }).join();
  }
  program.finish(View{0, 0, 8}, caches_for(program, 0));
  check(program.run({{{99}, 0, {}, 1}}).first.data[7] == table.at(99, 7), "a row wasn't packed");
}

}  // namespace

// The argument is how many random programs to try, for each instruction set and format. With a
// second one, the model of AMX is left out: under an emulator it is slow.
int main(int count, char** arguments) {
  const int programs = count > 1 ? std::stoi(arguments[1]) : 40;
  subject = "pool";
  check_pool();
  check_loading_beside_a_step(*runnable_kernels().front());
  std::vector<const Kernels*> all = runnable_kernels();
  if (count <= 2) all.push_back(&tables::amx_model);
  for (const Kernels* kernels : all) {
    for (Format format : {Format::fp32, Format::bf16, Format::int8, Format::int6, Format::int4}) {
      const Target target{*kernels, format};
      subject = std::string(kernels->name) + ", format " + std::to_string(int(format));
      generator.seed(1);  // every instruction set gets the same numbers
      check_linear(target);
      check_largest_sums(target);
      check_experts(target);
      check_guards(target, programs);
      if (format > Format::int8) continue;  // the rest have bf16's cache
      for (bool causal : {true, false}) check_attention(target, causal);
      check_attention_range(target);
      check_relative_scores(target);
      for (Index length : {1, 17, 32, 61}) check_cross_attention(target, length, 3 + length);
    }
    subject = kernels->name;
    check_blocks(*kernels);
    for (bool either : {false, true}) {
      for (Index size : {1, 7, 16, 37}) {
        check_norm({*kernels, Format::fp32}, size, either);
        check_rotary({*kernels, Format::fp32}, size, 2 * size + size % 3, either);
      }
    }
    for (Index size : {1, 37, 300}) {
      check_product({*kernels, Format::fp32}, size);
      check_convolution({*kernels, Format::fp32}, size, 2 + size % 3);
      check_delta_rule({*kernels, Format::fp32}, 1 + size % 20, 1 + size / 4);
    }
    check_conversions(*kernels);
    for (Index count : {1, 5, 64, 333}) {
      for (Draw draw : {Draw{1, 0, 1, 0, 0}, Draw{0.7, 3, 1, 0, 0}, Draw{2, 0, 0.6, 0, 0},
                        Draw{1, 0, 1, 0.1, 0}, Draw{1.5, 40, 0.9, 0.05, 0}}) {
        check_draw(*kernels, count, draw);
      }
    }
    std::printf("checked %s\n", kernels->name);
  }
  std::printf("%d checks, %d failures\n", checks, failures);
  return failures != 0;
}
