// The Python module `inferry.engine._native`. Its types are in `_native.pyi`.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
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
using Inputs = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Ids = std::vector<std::int32_t>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : runnable_kernels()) {
    if (name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this CPU can't run the instruction set " + name);
}

// NumPy has no bfloat16, so uint16 stands for it.
Dtype dtype_of(const Table& table) {
  constexpr nb::dlpack::dtype kFloat16{std::uint8_t(nb::dlpack::dtype_code::Float), 16, 1};
  if (table.dtype() == kFloat16) return Dtype::float16;
  if (table.dtype() == nb::dtype<std::uint16_t>()) return Dtype::bfloat16;
  if (table.dtype() == nb::dtype<std::uint8_t>()) return Dtype::uint8;
  if (table.dtype() == nb::dtype<std::int8_t>()) return Dtype::int8;
  require(table.dtype() == nb::dtype<float>(), "weights must be floats, or bytes");
  return Dtype::float32;
}

Source source_of(const Table& table) {
  return {table.data(),          dtype_of(table), Index(table.shape(0)),
          Index(table.shape(1)), table.stride(0), table.stride(1)};
}

std::optional<Source> source_of(const std::optional<Table>& table) {
  return table ? std::optional(source_of(*table)) : std::nullopt;
}

std::vector<float> copy_of(const std::optional<Vector>& vector) {
  if (!vector) return {};
  return {vector->data(), vector->data() + vector->size()};
}

void bind_matrices(nb::module_& m) {
  using nb::literals::operator""_a;
  using OptionalTable = const std::optional<Table>&;
  using OptionalVector = const std::optional<Vector>&;
  nb::enum_<Format>(m, "Format")
      .value("fp32", Format::fp32)
      .value("bf16", Format::bf16)
      .value("int8", Format::int8)
      .value("int6", Format::int6)
      .value("int4", Format::int4)
      .value("codes4", Format::codes4)
      .value("codes4_by16", Format::codes4_by16)
      .value("table4", Format::table4)
      .value("codes5", Format::codes5)
      .value("codes6_by16", Format::codes6_by16)
      .value("codes8", Format::codes8);
  nb::enum_<Dtype>(m, "Dtype")
      .value("float32", Dtype::float32)
      .value("float16", Dtype::float16)
      .value("bfloat16", Dtype::bfloat16)
      .value("int8", Dtype::int8);
  nb::enum_<Coding::Offsets>(m, "Offsets")
      .value("none", Coding::Offsets::none)
      .value("minimums", Coding::Offsets::minimums)
      .value("zeros", Coding::Offsets::zeros);
  nb::class_<Coding>(m, "Coding")
      .def("__init__", [](Coding* self, Dtype dtype, Coding::Offsets offsets, std::uint8_t zero,
                          const std::array<std::int8_t, 16>& levels) {
        new (self) Coding{dtype, offsets, zero, {}};
        std::copy(levels.begin(), levels.end(), self->levels);
      });
  nb::class_<Arena>(m, "Arena").def(nb::init<>()).def_prop_ro("used_bytes", &Arena::used_bytes);
  nb::class_<PackedMatrix>(m, "PackedMatrix")
      .def(
          "__init__",
          [](PackedMatrix* self, const std::string& isa, std::shared_ptr<Arena> memory,
             Format format, Index outputs, Index inputs, bool gated, Index experts,
             OptionalVector center, OptionalVector spread, Ids order,
             std::optional<Coding> coding) {
            new (self)
                PackedMatrix(kernels_named(isa), memory, format, {outputs, inputs, gated, experts},
                             {copy_of(center), copy_of(spread), order}, coding.value_or(Coding{}));
          },
          "isa"_a, "memory"_a, "format"_a, "outputs"_a, "inputs"_a, "gated"_a = false,
          "experts"_a = 1, "center"_a = nb::none(), "spread"_a = nb::none(), "order"_a = Ids{},
          "coding"_a = nb::none())
      .def(
          "pack",
          [](PackedMatrix& self, Index first_row, Index threads, const Table& rows) {
            self.pack(first_row, source_of(rows), threads);
          },
          WithoutGil())
      .def(
          "pack_codes",
          [](PackedMatrix& self, Index first_row, Index threads, const Table& codes,
             const Table& scales, OptionalTable offsets, OptionalTable outer_scales,
             OptionalTable outer_minimums) {
            self.pack(first_row,
                      CodedRows{source_of(codes), source_of(scales), source_of(offsets),
                                source_of(outer_scales), source_of(outer_minimums)},
                      threads);
          },
          "first_row"_a, "threads"_a, "codes"_a, "scales"_a, "offsets"_a.none(),
          "outer_scales"_a.none(), "outer_minimums"_a.none(), WithoutGil())
      .def("contents",
           [](PackedMatrix& self) {
             std::vector<nb::ndarray<nb::numpy, Byte, nb::ndim<1>>> arrays;
             for (const auto& [data, bytes] : self.contents()) {
               arrays.push_back({data, {std::size_t(bytes)}, nb::find(self)});
             }
             return arrays;
           })
      .def("set_bias", [](PackedMatrix& self, Index first_row, const Vector& bias) {
        self.set_bias(first_row, copy_of(bias));
      });
}

void add_linear(Program& program, View out, View in, std::shared_ptr<PackedMatrix> weights,
                Activation activation, std::optional<View> residual,
                const std::vector<std::tuple<Index, Index, Table, Table>>& tuples) {
  std::vector<Update> updates;
  for (const auto& [adapter, first_output, down, up] : tuples) {
    updates.push_back({adapter, first_output, source_of(down), source_of(up)});
  }
  program.add_linear(out, in, weights, activation, residual, updates);
}

using FeedFields =
    std::tuple<Ids, Index, Ids, Index, Ids, Ids, Index, Ids, Index,
               std::vector<std::pair<Index, Index>>, std::optional<Inputs>, bool, Index>;

auto run(Program& program, std::vector<FeedFields> tuples) {
  std::vector<Feed> feeds;
  feeds.reserve(tuples.size());
  for (auto& [tokens, position, pages, wanted, types, source_pages, source_tokens, window_pages,
              state, saves, inputs, is_causal, adapter] : tuples) {
    feeds.push_back({std::move(tokens), position, std::move(pages), wanted, std::move(types),
                     std::move(source_pages), source_tokens, std::move(window_pages), state});
    Feed& feed = feeds.back();
    for (const auto& [count, page] : saves) feed.saves.push_back({count, page});
    if (inputs) feed.inputs = inputs->data(), feed.num_inputs = inputs->size();
    feed.is_causal = is_causal, feed.adapter = adapter;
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

  m.def("amx_refusal", amx_refusal);
  bind_matrices(m);

  nb::enum_<Width>(m, "Width")
      .value("fp32", Width::fp32)
      .value("bf16", Width::bf16)
      .value("int8", Width::int8);
  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::none)
      .value("relu", Activation::relu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("silu", Activation::silu)
      .value("tanh", Activation::tanh)
      .value("sigmoid", Activation::sigmoid)
      .value("clamped_swiglu", Activation::clamped_swiglu);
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
  using Floats = std::vector<float>;
  nb::class_<Scoring>(m, "Scoring").def(nb::init<Index, float, Floats, float, Floats>());
  nb::class_<RelativeScores>(m, "RelativeScores").def(nb::init<View, View, Ids>());
  nb::class_<Routing>(m, "Routing").def(nb::init<View, Index, bool, Floats>());

  nb::class_<Program>(m, "Program")
      .def("__init__",
           [](Program* self, const std::string& isa, std::shared_ptr<Arena> weights, Width width,
              Index threads, Index step_tokens, Index context) {
             new (self)
                 Program(kernels_named(isa), weights, width, {threads, step_tokens, context});
           })
      .def("add_buffer", &Program::add_buffer)
      .def(
          "add_embed",
          [](Program& self, View out, const Table& table, Lookup by, std::optional<View> added,
             float scale) { self.add_embed(out, source_of(table), by, added, scale); },
          "out"_a, "table"_a, "by"_a, "added"_a.none(), "scale"_a = 1, WithoutGil())
      .def(
          "add_packed_embed",
          [](Program& self, View out, std::shared_ptr<PackedMatrix> table, Lookup by,
             std::optional<View> added,
             float scale) { self.add_embed(out, table, by, added, scale); },
          "out"_a, "table"_a, "by"_a, "added"_a.none(), "scale"_a = 1)
      .def("add_norm", &Program::add_norm)
      .def("add_linear", add_linear, "out"_a, "x"_a, "weights"_a, "activation"_a,
           "residual"_a.none(), "updates"_a = nb::list())
      .def("add_experts", &Program::add_experts, "out"_a, "x"_a, "routing"_a, "up"_a,
           "activation"_a, "down"_a, "residual"_a.none())
      .def("add_sum", &Program::add_sum)
      .def("add_product", &Program::add_product)
      .def("add_soft_cap", &Program::add_soft_cap)
      .def("add_input", &Program::add_input, "out"_a, "otherwise"_a = nb::none())
      .def("add_unfold", &Program::add_unfold)
      .def("add_convolution", &Program::add_convolution)
      .def("add_delta_rule", &Program::add_delta_rule)
      .def("add_angles", &Program::add_angles)
      .def("add_rotary", &Program::add_rotary)
      .def("add_causal_attention", &Program::add_causal_attention)
      .def("add_shared_attention", &Program::add_shared_attention)
      .def("add_full_attention", &Program::add_full_attention, "out"_a, "queries"_a, "keys"_a,
           "values"_a, "scoring"_a, "window"_a = 0, "ahead"_a = 0, "relative"_a = nb::none())
      .def("add_write_kv", &Program::add_write_kv)
      .def("add_cross_attention", &Program::add_cross_attention)
      .def("add_pool", &Program::add_pool)
      .def("add_select", &Program::add_select)
      .def(
          "finish",
          [](Program& self, std::optional<View> output,
             const std::array<std::shared_ptr<Cache>, 3>& caches) {
            self.finish(output, {caches});
          },
          "output"_a.none(), "caches"_a)
      .def("run", run)
      .def_prop_ro("scratch_bytes", &Program::scratch_bytes)
      .def_prop_ro("page_bytes", [](const Program& self) {
        return std::tuple(self.page_bytes(Group::full), self.page_bytes(Group::window),
                          self.page_bytes(Group::state));
      });
}
