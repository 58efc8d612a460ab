// The Python module `inferry.engine._native`. Its types are in `_native.pyi`.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <memory>

#include "dispatch.h"
#include "program.h"
#include "require.h"

namespace nb = nanobind;
using namespace inferry;

namespace {

using Table = nb::ndarray<nb::ro, nb::ndim<2>, nb::device::cpu>;
using Vector = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Logits = nb::ndarray<const float, nb::ndim<2>, nb::device::cpu>;
using Ids = std::vector<std::int32_t>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : runnable_kernels()) {
    if (name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this CPU can't run the instruction set " + name);
}

// NumPy has no bfloat16, so uint16 stands for it.
Source source_of(const Table& table) {
  constexpr nb::dlpack::dtype kFloat16{std::uint8_t(nb::dlpack::dtype_code::Float), 16, 1};
  const bool bfloat16 = table.dtype() == nb::dtype<std::uint16_t>();
  const bool float16 = table.dtype() == kFloat16;
  require(bfloat16 || float16 || table.dtype() == nb::dtype<float>(), "weights must be floats");
  const Dtype dtype = bfloat16 ? Dtype::bfloat16 : float16 ? Dtype::float16 : Dtype::float32;
  return {table.data(),          dtype,           Index(table.shape(0)),
          Index(table.shape(1)), table.stride(0), table.stride(1)};
}

Scoring scoring_of(Index head_width, float scale, const std::optional<Table>& bias) {
  return {head_width, scale, bias ? std::optional(source_of(*bias)) : std::nullopt};
}

std::vector<float> copy_of(const std::optional<Vector>& vector) {
  if (!vector) return {};
  return {vector->data(), vector->data() + vector->size()};
}

void add_linear(Program& program, View out, View in, const std::vector<Table>& parts,
                const std::optional<Vector>& bias, const std::optional<Table>& gate,
                const std::optional<Vector>& gate_bias, const std::optional<Vector>& center,
                const std::optional<Vector>& spread, Activation activation,
                std::optional<View> residual) {
  LinearWeights weights{
      {}, {}, copy_of(bias), copy_of(gate_bias), copy_of(center), copy_of(spread)};
  for (const Table& part : parts) weights.parts.push_back(source_of(part));
  if (gate) weights.gate = source_of(*gate);
  program.add_linear(out, in, weights, activation, residual);
}

auto run(Program& program,
         std::vector<std::tuple<Ids, Index, Ids, Index, Ids, Ids, Index>> tuples) {
  std::vector<Feed> feeds;
  feeds.reserve(tuples.size());
  for (auto& [tokens, position, pages, wanted, types, source_pages, source_tokens] : tuples) {
    feeds.push_back({std::move(tokens), position, std::move(pages), wanted, std::move(types),
                     std::move(source_pages), source_tokens});
  }
  const auto [output, rows] = [&] {
    nb::gil_scoped_release unlocked;
    return program.run(feeds);
  }();
  using Output = nb::ndarray<nb::numpy, float, nb::ndim<2>>;
  if (!output.data) return std::optional<Output>();
  return std::optional(Output(output.data, {std::size_t(rows), std::size_t(output.width)},
                              nb::find(program), {output.stride, 1}));
}

// Each draw is a row of `logits`, then the fields of a `Draw`.
std::vector<Index> draw(
    const std::string& isa, Index threads, const Logits& logits,
    const std::vector<std::tuple<Index, double, double, double, double, double>>& draws) {
  const Kernels& kernels = kernels_named(isa);
  if (draws.empty()) return {};
  const Index count = logits.shape(1);
  require(count == 1 || (count > 1 && logits.stride(1) == 1), "a row of logits must be contiguous");
  for (const auto& [row, temperature, top_k, top_p, min_p, uniform] : draws) {
    require(row >= 0 && row < Index(logits.shape(0)), "no such row of logits");
    require(temperature >= 0 && min_p <= 1 && uniform >= 0, "a sampling option is out of range");
  }
  Team team(threads);
  const Index padded = round_up(count, kBlock);
  const std::unique_ptr<float[]> scratch(new float[threads * padded]);
  std::vector<Index> tokens(draws.size());
  team.for_each(draws.size(), [&](Index i, Index thread) {
    const auto& [row, temperature, top_k, top_p, min_p, uniform] = draws[i];
    tokens[i] =
        kernels.draw({temperature, top_k, top_p, min_p, uniform},
                     logits.data() + row * logits.stride(0), count, &scratch[thread * padded]);
  });
  return tokens;
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // a model may well be alive when the interpreter exits
  m.attr("PAGE_TOKENS") = kPageTokens;
  m.attr("MAX_THREADS") = kMaxThreads;
  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : runnable_kernels()) names.push_back(kernels->name);
    return names;
  });
  m.def("draw", draw, WithoutGil());

  nb::enum_<Precision>(m, "Precision")
      .value("fp32", Precision::fp32)
      .value("bf16", Precision::bf16)
      .value("int8", Precision::int8);
  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::none)
      .value("relu", Activation::relu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("silu", Activation::silu)
      .value("tanh", Activation::tanh);
  nb::enum_<Lookup>(m, "Lookup")
      .value("token", Lookup::token)
      .value("position", Lookup::position)
      .value("type", Lookup::type);
  nb::enum_<Pooling>(m, "Pooling")
      .value("first", Pooling::first)
      .value("last", Pooling::last)
      .value("max", Pooling::max)
      .value("mean", Pooling::mean)
      .value("sum_over_root", Pooling::sum_over_root)
      .value("weighted_mean", Pooling::weighted_mean);
  nb::class_<Cache>(m, "Cache")
      .def(nb::init<Index, Index>())
      .def("copy", &Cache::copy, WithoutGil());
  nb::class_<View>(m, "View").def(nb::init<Index, Index, Index>());

  using nb::literals::operator""_a;
  nb::class_<Program>(m, "Program")
      .def("__init__",
           [](Program* self, const std::string& isa, Precision precision, Index threads,
              Index step_tokens, Index context) {
             new (self) Program(kernels_named(isa), precision, {threads, step_tokens, context});
           })
      .def("add_buffer", &Program::add_buffer)
      .def(
          "add_embed",
          [](Program& self, View out, const Table& table, Lookup by, std::optional<View> added) {
            self.add_embed(out, source_of(table), by, added);
          },
          "out"_a, "table"_a, "by"_a, "added"_a.none(), WithoutGil())
      .def(
          "add_norm",
          [](Program& self, View out, View in, const Vector& weight,
             const std::optional<Vector>& bias, float epsilon, bool centered) {
            self.add_norm(out, in, copy_of(weight), copy_of(bias), epsilon, centered);
          },
          "out"_a, "x"_a, "weight"_a, "bias"_a.none(), "epsilon"_a, "centered"_a)
      .def("add_linear", add_linear, "out"_a, "x"_a, "parts"_a, "bias"_a.none(), "gate"_a.none(),
           "gate_bias"_a.none(), "center"_a.none(), "spread"_a.none(), "activation"_a,
           "residual"_a.none(), WithoutGil())
      .def("add_angles", &Program::add_angles)
      .def("add_rotary", &Program::add_rotary)
      .def(
          "add_causal_attention",
          [](Program& self, View out, View queries, View keys, View values, Index head_width,
             float scale, const std::optional<Table>& bias, Index window) {
            self.add_causal_attention(out, queries, keys, values,
                                      scoring_of(head_width, scale, bias), window);
          },
          "out"_a, "queries"_a, "keys"_a, "values"_a, "head_width"_a, "scale"_a, "bias"_a.none(),
          "window"_a)
      .def(
          "add_full_attention",
          [](Program& self, View out, View queries, View keys, View values, Index head_width,
             float scale, const std::optional<Table>& bias) {
            self.add_full_attention(out, queries, keys, values,
                                    scoring_of(head_width, scale, bias));
          },
          "out"_a, "queries"_a, "keys"_a, "values"_a, "head_width"_a, "scale"_a, "bias"_a.none())
      .def("add_remember", &Program::add_remember)
      .def("add_cross_attention", &Program::add_cross_attention)
      .def("add_pool", &Program::add_pool)
      .def("add_select", &Program::add_select)
      .def("finish", &Program::finish, "output"_a.none(), "cache"_a)
      .def("run", run)
      .def_prop_ro("weight_bytes", &Program::weight_bytes)
      .def_prop_ro("page_bytes", &Program::page_bytes);
}
