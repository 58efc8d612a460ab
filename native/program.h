// A forward pass as a flat list of operations, built once and then run a step at a time.
#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <vector>

#include "arena.h"
#include "kernels.h"
#include "pool.h"

namespace inferry {

// Some columns of a buffer.
struct View {
  Index buffer, offset, width;
};

struct LinearWeights {
  std::vector<Source> parts;   // [outputs, inputs] each, one after the other
  std::optional<Source> gate;  // output = activation(gate) * parts
  std::vector<float> bias, gate_bias, center, spread;  // each may be empty
};

// What one sequence brings to a step.
struct Feed {
  std::vector<std::int32_t> tokens;
  Index position;  // of the first of them
  std::vector<std::int32_t> pages;
  Index wanted;  // for how many of its last tokens the output is wanted
};

// Every argument is checked here, so nothing that a caller passes can make a kernel leave its
// buffers: the error is std::invalid_argument. One thread at a time may use a program.
class Program {
 public:
  struct Limits {
    Index threads, step_tokens, context;
  };
  Program(const Kernels& kernels, Precision precision, Limits limits);
  Program(const Program&) = delete;

  // Neighbouring row-by-row operations run together, so a buffer keeps its width for life: a row
  // then overlaps only itself.
  Index add_buffer(Index width);

  // Looks up each token, or its position. `added` is an optional summand.
  void add_embed(View out, const Source& table, bool by_position, std::optional<View> added);
  void add_norm(View out, View in, const std::vector<float>& weight, const std::vector<float>& bias,
                float epsilon, bool centered);
  void add_linear(View out, View in, const LinearWeights& weights, Activation activation,
                  std::optional<View> residual);
  // The cosines, then the sines, of each position times `frequencies`, all times `scale`.
  void add_angles(View out, std::vector<float> frequencies, float scale);
  void add_rotary(View out, View in, View angles, Index head_width, bool interleaved);
  // `window` is 0 for none.
  void add_attention(View out, View queries, View keys, View values, Index head_width, float scale,
                     Index window);
  // Copies the wanted rows. Later operations run on those alone.
  void add_select(View out, View in);
  // Ends the building, and makes room for the cache.
  void finish(View output, Index pages);

  Index weight_bytes() const { return weights_.used_bytes(); }
  Index page_bytes() const { return page_bytes_; }

  // Returns the output, a row for each wanted token. It is overwritten by the next step.
  std::pair<Rows, Index> run(const std::vector<Feed>& feeds);

 private:
  static constexpr Index kAttentionRows = 32;  // query heads, over all tokens, in one task

  using RowOperation = std::function<void(Index row)>;
  using TeamOperation = std::function<void(Team&)>;
  // Operations that need only their own row share one job. Then comes one that needs them all.
  struct Stage {
    std::vector<RowOperation> by_row;
    TeamOperation together;
  };
  struct Layer {
    Linear linear;
    Index panels;
    const Layer* next;
  };
  struct Token {
    std::int32_t id, position;
    Index span;
  };

  Rows rows_of(View view) const;
  Rows whole(View view) const;
  const float* keep(const std::vector<float>& values);
  void add_by_row(RowOperation operation);
  void add_together(TeamOperation operation);
  void pack(const Matrix& matrix, const Source& source, const float* bias,
            const std::function<Index(Index)>& slot_of);
  void multiply(const Layer& layer, Team& team) const;
  void attend(const Attention& layer, Team& team);
  void begin_step(const std::vector<Feed>& feeds);

  const Kernels& kernels_;
  const PrecisionKernels& precise_;
  const Precision precision_;
  const Limits limits_;

  Arena weights_, scratch_;
  std::vector<Rows> buffers_;
  std::vector<Stage> stages_;
  std::deque<Layer> linears_;
  std::deque<Attention> attentions_;
  Index vocabulary_, page_bytes_ = 0, pages_ = 0, thread_scratch_bytes_ = 0;
  Byte *prepared_ = nullptr, *thread_scratch_ = nullptr;
  Rows output_{};
  bool selected_ = false;

  // The step being run.
  std::vector<Token> tokens_;
  std::vector<Span> spans_, pieces_;
  std::vector<Index> wanted_;
  Index rows_ = 0;
};

}  // namespace inferry
