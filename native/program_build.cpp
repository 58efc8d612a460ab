// Building a program: checking each operation, and packing its weights.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "program.h"
#include "require.h"

namespace inferry {
namespace {

constexpr Index kMaxWidth = 1 << 24;

// Calls body(row, values) for each row of `source`, widened to floats and padded with zeros.
template <class Body>
void for_each_row(const Kernels& kernels, const Source& source, Index threads, const Body& body) {
  constexpr Index kRowsPerTask = 32;
  const Index padded = round_up(source.columns, kBlock);
  std::vector<std::vector<float>> scratch(threads, std::vector<float>(padded));
  // Waiting for a step of another model before each of hundreds of tensors would take far longer.
  Team team(threads, std::try_to_lock);
  team.for_each(ceil_div(source.rows, kRowsPerTask), [&](Index task, Index thread) {
    float* values = scratch[thread].data();
    const Index end = std::min(source.rows, (task + 1) * kRowsPerTask);
    for (Index row = task * kRowsPerTask; row < end; ++row) {
      kernels.read_row(source, row, values);
      std::fill(values + source.columns, values + padded, 0.f);
      body(row, values);
    }
  });
}

}  // namespace

Program::Program(const Kernels& kernels, Precision precision, Limits limits)
    : kernels_(kernels),
      precise_(kernels.by_precision[int(precision)]),
      precision_(precision),
      limits_(limits),
      stages_(1),
      vocabulary_(std::numeric_limits<std::int32_t>::max()),
      types_(vocabulary_) {
  require(limits.threads >= 1 && limits.threads <= kMaxThreads, "threads must be 1 to 256");
  require(limits.step_tokens >= 1 && limits.step_tokens <= 1 << 18, "a step is 1 to 2^18 tokens");
  require(limits.context >= 1 && limits.context <= 1 << 24, "the context is 1 to 2^24 tokens");
}

Index Program::add_buffer(Index width) {
  require(width >= 1 && width <= kMaxWidth, "a buffer is 1 to 2^24 values wide");
  const Index stride = round_up(width, kBlock) + 16;  // an odd number of cache lines
  buffers_.push_back({scratch_.allocate<float>(limits_.step_tokens * stride), stride, width});
  return buffers_.size() - 1;
}

Rows Program::rows_of(View view) const {
  require(view.buffer >= 0 && view.buffer < Index(buffers_.size()), "no such buffer");
  const Rows& buffer = buffers_[view.buffer];
  require(view.offset >= 0 && view.width >= 1 && view.width <= buffer.width - view.offset,
          "a view reaches outside its buffer");
  return {buffer.data + view.offset, buffer.stride, view.width};
}

Rows Program::whole(View view) const {
  const Rows rows = rows_of(view);
  require(rows.width == buffers_[view.buffer].width, "this operand must be a whole buffer");
  return rows;
}

const float* Program::keep(const std::vector<float>& values) {
  if (values.empty()) return nullptr;
  float* kept = weights_.allocate<float>(values.size());
  std::copy(values.begin(), values.end(), kept);
  return kept;
}

void Program::add_by_row(RowOperation operation) {
  require(!cache_, "the program is finished");
  stages_.back().by_row.push_back(std::move(operation));
}

void Program::add_together(TeamOperation operation) {
  require(!cache_, "the program is finished");
  stages_.back().together = std::move(operation);
  stages_.emplace_back();
}

void Program::add_embed(View out, const Source& table, Lookup by, std::optional<View> added) {
  const Rows output = rows_of(out), summand = added ? rows_of(*added) : Rows{};
  const Index width = output.width;
  require(!selected_, "an embedding can't follow the selection");
  require(table.columns == width && (!added || added->width == width), "embedding widths differ");
  require(!added || added->buffer != out.buffer, "an embedding can't be added in place");
  std::int32_t Token::* index = &Token::id;
  if (by == Lookup::position) {
    require(table.rows >= limits_.context, "fewer positions than the context");
    index = &Token::position;
  } else if (by == Lookup::type) {
    types_ = std::min(types_, table.rows);
    index = &Token::type;
  } else {
    vocabulary_ = std::min(vocabulary_, table.rows);
  }

  const bool exact = precision_ == Precision::fp32;
  const Index row_bytes = width * (exact ? 4 : 2);
  Byte* data = weights_.allocate(table.rows * row_bytes);
  for_each_row(kernels_, table, limits_.threads, [&](Index row, const float* values) {
    Byte* to = data + row * row_bytes;
    if (exact) std::copy_n(values, width, reinterpret_cast<float*>(to));
    else kernels_.round_to_bfloat16(values, width, reinterpret_cast<std::uint16_t*>(to));
  });
  const Source kept{data, exact ? Dtype::float32 : Dtype::bfloat16, table.rows, width, width, 1};

  add_by_row([=](Index row) {
    float* to = row_of(output, row);
    kernels_.read_row(kept, tokens_[row].*index, to);
    if (summand.data) std::transform(to, to + width, row_of(summand, row), to, std::plus<>());
  });
}

void Program::add_norm(View out, View in, const std::vector<float>& weight,
                       const std::vector<float>& bias, float epsilon, bool centered) {
  const Rows output = rows_of(out), input = rows_of(in);
  const Index run = weight.size();
  require(run > 0 && in.width % run == 0 && out.width == in.width, "a norm's widths differ");
  require(bias.empty() || bias.size() == weight.size(), "a norm's bias and weight differ in size");
  const Norm norm{keep(weight), keep(bias), run, epsilon, centered};
  add_by_row([=](Index row) {
    kernels_.norm(norm, row_of(input, row), input.width, row_of(output, row));
  });
}

void Program::pack(const Matrix& matrix, const Source& source, const float* bias,
                   const std::function<Index(Index)>& slot_of) {
  for_each_row(kernels_, source, limits_.threads, [&](Index row, float* values) {
    precise_.pack(matrix, slot_of(row), values, bias ? bias[row] : 0);
  });
}

void Program::add_linear(View out, View in, const LinearWeights& weights, Activation activation,
                         std::optional<View> residual) {
  const Rows output = whole(out), input = rows_of(in);
  const auto& [parts, gate, bias, gate_bias, center, spread] = weights;
  const auto fits = [](const std::vector<float>& v, Index n) {
    return v.empty() || Index(v.size()) == n;
  };
  Index outputs = 0;
  for (const Source& part : parts) {
    require(part.columns == in.width, "a linear layer's weights and input differ in width");
    outputs += part.rows;
  }
  require(outputs == out.width, "a linear layer's weights and output differ in width");
  require(!gate || (gate->rows == outputs && gate->columns == in.width), "a gate's shape differs");
  require(fits(bias, outputs) && fits(gate_bias, outputs), "a bias and its layer differ in width");
  require(fits(center, in.width) && center.size() == spread.size(), "a center or spread is amiss");
  require(!residual || residual->width == outputs, "a residual and its layer differ in width");

  const Index panel = kernels_.panel_width, outputs_per_panel = gate ? panel / 2 : panel;
  const Index panels = ceil_div(outputs, outputs_per_panel);
  Matrix matrix{nullptr, in.width, panels, keep(center), keep(spread)};
  matrix.data = weights_.allocate(precise_.matrix_bytes(in.width, panels));
  const auto slot = [&](Index i) { return i / outputs_per_panel * panel + i % outputs_per_panel; };
  if (gate) pack(matrix, *gate, gate_bias.empty() ? nullptr : gate_bias.data(), slot);
  Index first = 0;
  for (const Source& part : parts) {
    pack(matrix, part, bias.empty() ? nullptr : bias.data() + first,
         [&](Index i) { return slot(first + i) + panel - outputs_per_panel; });
    first += part.rows;
  }

  const Linear linear{matrix,
                      nullptr,
                      precise_.prepared_bytes(in.width),
                      output,
                      residual ? whole(*residual) : Rows{},
                      activation,
                      gate.has_value()};
  add_by_row([=](Index row) {
    precise_.prepare(matrix, row_of(input, row), prepared_ + row * linear.input_stride);
  });
  const Layer* layer = &linears_.emplace_back(Layer{linear, nullptr});
  add_together([=](Team& team) { multiply(*layer, team); });
}

void Program::add_angles(View out, std::vector<float> frequencies, float scale) {
  const Rows output = rows_of(out);
  const Index pairs = frequencies.size();
  require(!selected_, "angles can't follow the selection");
  require(out.width == 2 * pairs, "angles need two columns for each frequency");
  add_by_row([=](Index row) {
    float* to = row_of(output, row);
    for (Index i = 0; i < pairs; ++i) {
      const float angle = tokens_[row].position * frequencies[i];
      to[i] = std::cos(angle) * scale, to[pairs + i] = std::sin(angle) * scale;
    }
  });
}

void Program::add_rotary(View out, View in, View angles, Index head_width, bool interleaved) {
  const Rows output = rows_of(out), input = rows_of(in), table = rows_of(angles);
  require(angles.width <= head_width && in.width % head_width == 0 && out.width == in.width,
          "a rotation's widths differ");
  const Rotary rotary{head_width, angles.width / 2, interleaved};
  add_by_row([=](Index row) {
    kernels_.rotate(rotary, row_of(table, row), row_of(input, row), input.width,
                    row_of(output, row));
  });
}

Attention& Program::new_attention(Index width, Index kv_width, const Scoring& scoring) {
  const auto& [head_width, scale, bias] = scoring;
  require(!cache_, "the program is finished");
  require(!selected_, "attention can't follow the selection");
  require(head_width >= 1 && kv_width % head_width == 0 && width % kv_width == 0,
          "attention's widths don't divide into heads");
  require(scale > 0, "attention's scale isn't positive");
  Attention layer{};
  layer.heads = width / head_width, layer.kv_heads = kv_width / head_width;
  layer.head_width = head_width, layer.scale = scale;
  if (bias) {
    require(bias->rows == layer.heads && bias->columns % 2, "attention's bias has the wrong shape");
    std::vector<float> values(bias->rows * bias->columns);
    for (Index head = 0; head < bias->rows; ++head) {
      kernels_.read_row(*bias, head, &values[head * bias->columns]);
    }
    for (float& value : values) value /= scale;
    layer.bias = keep(values), layer.reach = bias->columns / 2;
  }
  return attentions_.emplace_back(layer);
}

Attention& Program::new_self_attention(View out, View queries, View keys, View values,
                                       const Scoring& scoring) {
  const Rows output = rows_of(out), q = rows_of(queries), k = rows_of(keys), v = rows_of(values);
  require(output.width == q.width && k.width == v.width, "attention's widths differ");
  Attention& layer = new_attention(q.width, k.width, scoring);
  layer.output = output, layer.queries = q, layer.keys = k, layer.values = v;
  return layer;
}

void Program::place_in_page(Attention& layer, Index& page_bytes) {
  layer.head_bytes = precise_.cached_head_bytes(layer.head_width);
  page_offsets_.emplace_back(&layer, page_bytes);
  page_bytes += layer.kv_heads * layer.head_bytes;
}

void Program::add_causal_attention(View out, View queries, View keys, View values,
                                   const Scoring& scoring, Index window) {
  require(window >= 0, "attention's window is negative");
  Attention* layer = &new_self_attention(out, queries, keys, values, scoring);
  layer->window = window > 0 ? std::min(window, limits_.context) : limits_.context;
  place_in_page(*layer, own_bytes_);
  add_by_row([=](Index row) {
    const Span& span = spans_[tokens_[row].span];
    precise_.remember(*layer, span, row - span.row);
  });
  add_together([=](Team& team) { attend(*layer, spans_, team); });
}

void Program::add_full_attention(View out, View queries, View keys, View values,
                                 const Scoring& scoring) {
  Attention* layer = &new_self_attention(out, queries, keys, values, scoring);
  layer->page_bytes = precise_.cached_head_bytes(layer->head_width);
  add_together([=](Team& team) { attend_fully(*layer, team); });
  needs_whole_sequences_ = true;
}

void Program::add_remember(View keys, View values, Index head_width) {
  const Rows k = rows_of(keys), v = rows_of(values);
  require(k.width == v.width, "attention's widths differ");
  Attention* layer = &new_attention(k.width, k.width, {head_width, 1, std::nullopt});
  layer->keys = k, layer->values = v;
  place_in_page(*layer, own_bytes_);
  add_together([=](Team& team) {
    team.for_each(spans_.size() * layer->heads, [&](Index task, Index) {
      precise_.remember_all(*layer, spans_[task / layer->heads], task % layer->heads);
    });
  });
  needs_whole_sequences_ = true;
}

void Program::add_cross_attention(View out, View queries, Index head_width, float scale) {
  const Rows output = rows_of(out), q = rows_of(queries);
  require(output.width == q.width, "attention's widths differ");
  Attention* layer = &new_attention(q.width, q.width, {head_width, scale, std::nullopt});
  layer->output = output, layer->queries = q;
  place_in_page(*layer, source_bytes_);
  add_together([=](Team& team) { attend(*layer, source_spans_, team); });
}

void Program::add_select(View out, View in) {
  const Rows output = rows_of(out), input = rows_of(in);
  require(out.width == in.width && out.buffer != in.buffer,
          "a selection needs a buffer of its own");
  add_together([=](Team&) {
    rows_ = wanted_.size();
    for (Index row = 0; row < rows_; ++row) {
      std::copy_n(row_of(input, wanted_[row]), input.width, row_of(output, row));
    }
  });
  selected_ = true;
}

void Program::add_pool(View out, View in, Pooling pooling) {
  const Rows output = rows_of(out), input = rows_of(in);
  require(out.width == in.width && out.buffer != in.buffer, "a pool needs a buffer of its own");
  add_together([=](Team& team) { pool(output, input, pooling, team); });
  selected_ = needs_whole_sequences_ = true;
}

void Program::finish(std::optional<View> output, std::shared_ptr<Cache> cache) {
  require(!cache_, "the program is finished");
  require(cache && cache->page_bytes >= page_bytes(), "the cache's pages are too small");
  require(cache->page_bytes % sizeof(float) == 0, "the cache's pages would be misaligned");
  if (output) output_ = rows_of(*output);

  Index prepared_bytes = 0;
  for (const Layer& layer : linears_)
    prepared_bytes = std::max(prepared_bytes, layer.linear.input_stride);
  prepared_ = scratch_.allocate(limits_.step_tokens * prepared_bytes);
  for (std::size_t i = 0; i < linears_.size(); ++i) {
    linears_[i].linear.input = prepared_;
    linears_[i].next = &linears_[(i + 1) % linears_.size()].linear.matrix;
  }

  consecutive_pages_.resize(ceil_div(std::min(limits_.context, limits_.step_tokens), kPageTokens));
  std::iota(consecutive_pages_.begin(), consecutive_pages_.end(), 0);
  Index private_page_bytes = 0;  // so far, only the layers with full attention have a page size
  for (const Attention& layer : attentions_) {
    const Index bytes = precise_.attention_scratch_bytes(layer.head_width, limits_.context);
    scores_bytes_ = std::max(scores_bytes_, round_up(bytes, 128));
    private_page_bytes = std::max(private_page_bytes, layer.page_bytes);
  }
  thread_scratch_bytes_ = scores_bytes_ + consecutive_pages_.size() * private_page_bytes;
  thread_scratch_ = scratch_.allocate(limits_.threads * thread_scratch_bytes_);

  for (const auto& [layer, offset] : page_offsets_) {
    layer->cache = cache->data() + offset, layer->page_bytes = cache->page_bytes;
  }
  cache_ = std::move(cache);
}

}  // namespace inferry
