// Building a program: checking each operation, and planning its memory.
#include <algorithm>
#include <cmath>
#include <limits>

#include "program.h"

namespace inferry {

Program::Program(const Kernels& kernels, std::shared_ptr<Arena> weights, Width width, Limits limits)
    : kernels_(kernels),
      caching_(kernels.caches[int(width)]),
      uncached_(kernels.caches[int(std::min(width, Width::bf16))]),
      width_(width),
      limits_(limits),
      weights_(std::move(weights)),
      stages_(1),
      vocabulary_(std::numeric_limits<std::int32_t>::max()),
      types_(vocabulary_) {
  require(limits.threads >= 1 && limits.threads <= kMaxThreads, "threads must be 1 to 256");
  require(limits.step_tokens >= 1 && limits.step_tokens <= 1 << 18, "a step is 1 to 2^18 tokens");
  require(limits.context >= 1 && limits.context <= 1 << 24, "the context is 1 to 2^24 tokens");
}

Rows Program::new_rows(Index count, Index width) {
  const Index stride = (ceil_div(width + kMostOverrun, 16) | 1) * 16;  // an odd number of lines
  return {scratch_.allocate<float>(count * stride), stride, width};
}

Index Program::add_buffer(Index width) {
  require(width >= 1 && width <= kMaxWidth, "a buffer is 1 to 2^24 values wide");
  buffers_.push_back(new_rows(limits_.step_tokens, width));
  return buffers_.size() - 1;
}

Rows Program::rows_of(View view) const {
  require(view.buffer >= 0 && view.buffer < Index(buffers_.size()), "no such buffer");
  const Rows& buffer = buffers_[view.buffer];
  require(view.offset >= 0 && view.width >= 1 && view.width <= buffer.width - view.offset,
          "a view reaches outside its buffer");
  return {buffer.data + view.offset, buffer.stride, view.width};
}

void Program::add_by_row(RowOperation operation) {
  require_unfinished();
  stages_.back().by_row.push_back(std::move(operation));
}

void Program::add_together(TeamOperation operation) {
  require_unfinished();
  stages_.back().together = std::move(operation);
  stages_.emplace_back();
}

void Program::add_input(View out, std::optional<View> otherwise) {
  const Rows output = rows_of(out), usual = otherwise ? rows_of(*otherwise) : Rows{};
  require(!otherwise || (otherwise->width == out.width && otherwise->buffer != out.buffer),
          "an input needs a buffer of its own, as wide as what it replaces");
  require(!selected_ && input_width_ == 0, "a program has one input, before the selection");
  add_by_row([=](Index row) {
    const Index sequence = tokens_[row].span, width = output.width;
    const float* inputs = (*feeds_)[sequence].inputs;
    float* to = row_of(output, row);
    if (inputs) std::copy_n(inputs + (row - spans_[sequence].row) * width, width, to);
    else if (usual.data) std::copy_n(row_of(usual, row), width, to);
    else std::fill_n(to, width, 0.0f);
  });
  input_width_ = output.width;
}

void Program::add_lookup(View out, Index rows, Index columns, Lookup by, std::optional<View> added,
                         float scale, std::function<void(Index, float*)> read_row) {
  const Rows output = rows_of(out), summand = added ? rows_of(*added) : Rows{};
  const Index width = output.width;
  require(!selected_, "an embedding can't follow the selection");
  require(columns == width && (!added || added->width == width), "embedding widths differ");
  require(!added || added->buffer != out.buffer, "an embedding can't be added in place");
  std::int32_t Token::* index = &Token::id;
  if (by == Lookup::position) {
    require(rows >= limits_.context, "fewer positions than the context");
    index = &Token::position;
  } else if (by == Lookup::type) {
    types_ = std::min(types_, rows);
    index = &Token::type;
  } else {
    vocabulary_ = std::min(vocabulary_, rows);
  }
  add_by_row([=](Index row) {
    float* to = row_of(output, row);
    read_row(tokens_[row].*index, to);
    if (scale != 1) std::for_each(to, to + width, [=](float& x) { x *= scale; });
    if (summand.data) std::transform(to, to + width, row_of(summand, row), to, std::plus<>());
  });
}

void Program::add_embed(View out, std::shared_ptr<const PackedMatrix> table, Lookup by,
                        std::optional<View> added, float scale) {
  require(!table->shape.gated && table->shape.experts == 1, "an embedding must be a plain matrix");
  add_lookup(out, table->shape.outputs, table->shape.inputs, by, added, scale,
             [=](Index row, float* to) { table->unpack(row, to); });
}

void Program::add_embed(View out, const Source& table, Lookup by, std::optional<View> added,
                        float scale) {
  const bool exact = width_ == Width::fp32;
  const Index width = table.columns, row_bytes = width * (exact ? 4 : 2);
  Byte* data = weights_->allocate(table.rows * row_bytes);
  for_each_row(kernels_, table, limits_.threads, [&](Index row, const float* values) {
    Byte* to = data + row * row_bytes;
    if (exact) std::copy_n(values, width, reinterpret_cast<float*>(to));
    else kernels_.round_to_bfloat16(values, width, reinterpret_cast<std::uint16_t*>(to));
  });
  const Source kept{data, exact ? Dtype::float32 : Dtype::bfloat16, table.rows, width, width, 1};
  add_lookup(out, table.rows, width, by, added, scale,
             [=](Index row, float* to) { kernels_.read_row(kept, row, to); });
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

void Program::add_sum(View out, View first, View second, float scale) {
  const Rows output = rows_of(out), a = rows_of(first), b = rows_of(second);
  require(a.width == out.width && b.width == out.width, "a sum's widths differ");
  add_by_row([=](Index row) {
    const float* left = row_of(a, row);
    std::transform(left, left + a.width, row_of(b, row), row_of(output, row),
                   [=](float x, float y) { return (x + y) * scale; });
  });
}

void Program::add_product(View out, View first, View second, Activation activation) {
  const Rows output = rows_of(out), a = rows_of(first), b = rows_of(second);
  require((a.width == out.width || a.width == 1) && b.width == out.width,
          "a product's widths differ");
  add_by_row([=](Index row) {
    kernels_.multiply(activation, row_of(a, row), a.width == 1, row_of(b, row), b.width,
                      row_of(output, row));
  });
}

void Program::add_soft_cap(View x, float cap) {
  const Rows rows = rows_of(x);
  add_by_row([=](Index row) { kernels_.soft_cap(cap, rows.width, row_of(rows, row)); });
}

void Program::add_unfold(View out, View in) {
  const Rows output = rows_of(out), input = rows_of(in);
  const Index size = out.width / in.width, width = in.width;
  require(!selected_, "unfolding can't follow the selection");
  require(out.width % width == 0 && size % 2 && out.buffer != in.buffer,
          "unfolding needs a buffer of its own, an odd number of times as wide");
  add_together([=](Team& team) {
    team.for_each(rows_, [&](Index row, Index) {
      const Span& span = spans_[tokens_[row].span];
      float* to = row_of(output, row);
      for (Index other = row - size / 2; other <= row + size / 2; ++other, to += width) {
        if (other < span.row || other >= span.row + span.tokens) std::fill_n(to, width, 0.f);
        else std::copy_n(row_of(input, other), width, to);
      }
    });
  });
  needs_whole_sequences_ = true;
}

void Program::add_linear(View out, View in, std::shared_ptr<const PackedMatrix> weights,
                         Activation activation, std::optional<View> residual,
                         const std::vector<Update>& updates) {
  const Rows output = rows_of(out), input = rows_of(in);
  const auto [outputs, inputs, gated, experts] = weights->shape;
  require(experts == 1, "a linear layer's weights are those of experts");
  require(&weights->kernels == &kernels_, "weights were packed for another instruction set");
  require(inputs == in.width, "a linear layer's weights and input differ in width");
  require(outputs == out.width, "a linear layer's weights and output differ in width");
  require(!residual || residual->width == outputs, "a residual and its layer differ in width");

  const Index stride = weights->format.prepared_bytes(inputs);
  const Rows summand = residual ? rows_of(*residual) : Rows{};
  Linear linear{weights->matrix(), nullptr, stride, output, summand, activation, gated};
  if (!updates.empty()) {
    add_updates(input, gated ? 2 * outputs : outputs, updates);
    linear.addends = addends_.data();
  }
  prepared_bytes_ = std::max(prepared_bytes_, linear.input_stride);
  add_by_row([=](Index row) {
    weights->format.prepare(linear.matrix, row_of(input, row),
                            prepared_ + row * linear.input_stride);
  });
  const Layer* layer = &linears_.emplace_back(Layer{weights, linear, nullptr});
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

void Program::add_select(View out, View in) {
  const Rows output = rows_of(out), input = rows_of(in);
  require(out.width == in.width && out.buffer != in.buffer,
          "a selection needs a buffer of its own");
  add_together([=](Team&) {
    rows_ = wanted_.size();
    for (Index row = 0; row < rows_; ++row) {
      std::copy_n(row_of(input, wanted_[row]), input.width, row_of(output, row));
      row_adapters_[row] = (*feeds_)[tokens_[wanted_[row]].span].adapter;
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

void Program::finish(std::optional<View> output, const Caches& caches) {
  require_unfinished();
  for (Group group : {Group::full, Group::window, Group::state}) {
    const auto& cache = caches[group];
    require(cache && cache->page_bytes >= page_bytes(group), "the cache's pages are too small");
    require(cache->page_bytes % sizeof(float) == 0, "the cache's pages would be misaligned");
  }
  if (output) output_ = rows_of(*output);

  prepared_ = scratch_.allocate((limits_.step_tokens + kMostTileRows) * prepared_bytes_);
  for (std::size_t i = 0; i < linears_.size(); ++i) {
    linears_[i].linear.input = prepared_;
    // A format knows the layout of its own matrices only.
    const Layer& next = linears_[(i + 1) % linears_.size()];
    const bool is_alike = &next.weights->format == &linears_[i].weights->format;
    linears_[i].next = &(is_alike ? next : linears_[i]).linear.matrix;
  }

  finish_attention(caches);
  finish_experts();
  addend_rows_ = new_rows(addends_.size(), addend_rows_.width);
  zero_state_ = scratch_.allocate<float>(part_floats_);
  thread_states_ = scratch_.allocate<float>(limits_.threads * part_floats_);
  caches_ = caches, finished_ = true;
}

}  // namespace inferry
