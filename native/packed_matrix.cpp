#include "packed_matrix.h"

#include <algorithm>

#include "pool.h"
#include "require.h"

namespace inferry {
namespace {

// Neighbouring rows share the lines of a panel, so one thread packs them.
constexpr Index kRowsPerTask = 32;

template <class Body>
void share_rows(Index rows, Index threads, const Body& body) {
  // Waiting for a step of another model before each of hundreds of tensors would take far longer.
  Team team(threads, std::try_to_lock);
  team.for_each(ceil_div(rows, kRowsPerTask), [&](Index task, Index thread) {
    const Index end = std::min(rows, (task + 1) * kRowsPerTask);
    for (Index row = task * kRowsPerTask; row < end; ++row) body(row, thread);
  });
}

template <class T = void>
const T* row_of(const std::optional<Source>& array, Index row) {
  if (!array) return nullptr;
  const Index offset = row * array->row_stride * size_of(array->dtype);
  return reinterpret_cast<const T*>(static_cast<const Byte*>(array->data) + offset);
}

}  // namespace

void for_each_row(const Kernels& kernels, const Source& source, Index threads,
                  const std::function<void(Index, float*)>& body) {
  require(size_of(source.dtype) > 1, "weights must be floats");
  require(threads >= 1 && threads <= kMaxThreads, "threads must be 1 to 256");
  const Index padded = round_up(source.columns, kBlock);
  std::vector<float> scratch(threads * padded);
  share_rows(source.rows, threads, [&](Index row, Index thread) {
    float* values = scratch.data() + thread * padded;
    kernels.read_row(source, row, values);
    std::fill(values + source.columns, values + padded, 0.f);
    body(row, values);
  });
}

PackedMatrix::PackedMatrix(const Kernels& kernels, std::shared_ptr<Arena> memory, Format format,
                           Shape shape, const Adjustments& adjustments, const Coding& coding)
    : kernels(kernels),
      format(kernels.formats[int(format)]),
      shape(shape),
      memory_(std::move(memory)) {
  const auto& [center, spread, order] = adjustments;
  const Index inputs = shape.inputs;
  const auto fits = [&](const auto& v) { return v.empty() || Index(v.size()) == inputs; };
  require(std::min(inputs, shape.outputs) >= 1 && std::max(inputs, shape.outputs) <= kMaxWidth,
          "a matrix has 1 to 2^24 rows and columns");
  require(shape.experts >= 1 && shape.experts <= kMaxWidth / shape.outputs,
          "a layer's experts have 1 to 2^24 outputs in all");
  require(fits(center) && fits(spread) && fits(order),
          "a matrix and its adjustments differ in width");
  require(std::all_of(order.begin(), order.end(), [&](Index i) { return i >= 0 && i < inputs; }),
          "a column is for an input that isn't there");
  if (this->format.block) {
    require(inputs % 32 == 0, "quantized rows must be a multiple of 32 long");
    require(center.empty() && spread.empty(), "quantized weights can't be adjusted");
    require(coding.dtype != Dtype::uint8, "scales must be floats or int8");
    require(coding.dtype != Dtype::int8 || inputs % kGroup == 0,
            "rows with outer scales must be a multiple of 256 long");
  } else {
    require(order.empty(), "only quantized weights may be in another order");
  }

  const Index panels = shape.experts * expert_panels();
  matrix_ = {nullptr, inputs,       panels,       nullptr,    nullptr,
             coding,  keep(center), keep(spread), keep(order)};
  matrix_.scales = memory_->allocate<float>(panels * kernels.panel_width);
  matrix_.biases = memory_->allocate<float>(panels * kernels.panel_width);
  matrix_.data = memory_->allocate(this->format.matrix_bytes(matrix_));
}

template <class T>
const T* PackedMatrix::keep(const std::vector<T>& values) {
  if (values.empty()) return nullptr;
  T* kept = memory_->allocate<T>(round_up(values.size(), kBlock));
  std::copy(values.begin(), values.end(), kept);
  return kept;
}

Index PackedMatrix::slot_of(Index row) const {
  const Index first = row / expert_rows() * expert_panels() * kernels.panel_width;
  row %= expert_rows();
  if (!shape.gated) return first + row;
  const Index half = kernels.panel_width / 2, output = row % shape.outputs;
  return first + output / half * 2 * half + row / shape.outputs * half + output % half;
}

void PackedMatrix::check_rows(Index first, Index count) const {
  require(first >= 0 && first <= shape.experts * expert_rows() - count,
          "some rows lie outside their matrix");
}

void PackedMatrix::pack(Index first_row, const Source& rows, Index threads) {
  require(format.pack, "this format takes codes");
  require(rows.columns == shape.inputs, "some rows and their matrix differ in width");
  check_rows(first_row, rows.rows);
  const Matrix& m = matrix_;
  for_each_row(kernels, rows, threads, [&](Index row, float* values) {
    const Index slot = slot_of(first_row + row), count = m.inputs;
    if (m.center) std::transform(values, values + count, m.center, values, std::minus<>());
    if (m.spread) std::transform(values, values + count, m.spread, values, std::divides<>());
    format.pack(m, slot, values);
  });
}

void PackedMatrix::pack(Index first_row, const CodedRows& rows, Index threads) {
  require(format.pack_codes, "this format takes floats");
  const Index count = rows.codes.rows, inputs = shape.inputs;
  check_rows(first_row, count);
  const auto check = [&](const std::optional<Source>& array, bool wanted, Dtype dtype, Index each) {
    require(array.has_value() == wanted, "quantized rows lack a part, or have one too many");
    require(!array ||
                (array->dtype == dtype && array->rows == count && array->columns == inputs / each &&
                 (array->column_stride == 1 || array->columns == 1)),
            "a part of some quantized rows has the wrong type or shape");
  };
  const auto [dtype, offsets, zero, levels] = matrix_.coding;
  const bool has_outer = dtype == Dtype::int8, has_minimums = offsets == Coding::Offsets::minimums;
  check(rows.codes, true, Dtype::uint8, 1);
  check(rows.scales, true, dtype, format.block);
  check(rows.offsets, offsets != Coding::Offsets::none, has_minimums ? dtype : Dtype::uint8,
        format.block);
  check(rows.outer_scales, has_outer, Dtype::float16, kGroup);
  check(rows.outer_minimums, has_outer && has_minimums, Dtype::float16, kGroup);
  share_rows(count, threads, [&](Index row, Index) {
    format.pack_codes(matrix_, slot_of(first_row + row),
                      {row_of<std::uint8_t>(rows.codes, row), row_of(rows.scales, row),
                       row_of(rows.offsets, row), row_of<std::uint16_t>(rows.outer_scales, row),
                       row_of<std::uint16_t>(rows.outer_minimums, row)});
  });
}

void PackedMatrix::set_bias(Index first_row, const std::vector<float>& bias) {
  check_rows(first_row, bias.size());
  for (float value : bias) matrix_.biases[slot_of(first_row++)] = value;
}

std::vector<std::pair<Byte*, Index>> PackedMatrix::contents() {
  const Matrix& m = matrix_;
  std::vector<std::pair<Byte*, Index>> parts{{m.data, format.matrix_bytes(m)}};
  const auto add = [&](const float* values, Index count) {
    if (!values) return;
    parts.emplace_back(reinterpret_cast<Byte*>(const_cast<float*>(values)), count * sizeof(float));
  };
  add(m.scales, m.panels * kernels.panel_width), add(m.biases, m.panels * kernels.panel_width);
  add(m.center, m.inputs), add(m.spread, m.inputs);
  return parts;
}

void PackedMatrix::unpack(Index row, float* out) const {
  const Matrix& m = matrix_;
  const float scale = m.scales[row];
  for (Index begin = 0; begin < m.inputs; begin += kGroup) {
    float group[kGroup];
    format.unpack(m, row, begin, group);
    for (Index i = begin; i < std::min(begin + kGroup, m.inputs); ++i) {
      const float weight = group[i - begin] * scale * (m.spread ? m.spread[i] : 1);
      out[m.order ? m.order[i] : i] = m.center ? weight + m.center[i] : weight;
    }
  }
}

}  // namespace inferry
