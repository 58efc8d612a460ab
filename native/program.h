// A forward pass as a flat list of operations, built once and then run a step at a time.
#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "arena.h"
#include "cache.h"
#include "kernels.h"
#include "packed_matrix.h"
#include "pool.h"
#include "require.h"

namespace inferry {

// Some columns of a buffer.
struct View {
  Index buffer, offset, width;
};

// Which of a token's numbers picks its row of an embedding.
enum class Lookup { token, position, type };

// How a sequence's rows become one. `weighted_mean` weighs each by its position, counted from 1.
enum class Pooling { first, last, max, mean, sum_over_root, weighted_mean };

// `Attention` explains these.
struct Scoring {
  Index head_width;
  float scale;
  std::vector<float> bias = {};  // [heads, 2 * reach + 1]
  float cap = 0;
  std::vector<float> sinks = {};
};
struct RelativeScores {
  View by_query, by_key;
  std::vector<std::int32_t> buckets;  // 2 * reach + 1
};

// A token goes to the `count` experts with the highest scores. Each one's output is weighted by the
// softmax of all the scores or, if `normalized`, of those alone, and by its own scale.
struct Routing {
  View scores;
  Index count;
  bool normalized;
  std::vector<float> scales = {};  // none if all are 1
};

// What one adapter adds to some of a layer's outputs, before the activation: up @ (down @ input).
// In a gated layer, the gate's outputs count first.
struct Update {
  Index adapter, first_output;
  Source down, up;  // [rank, inputs] and [rank, outputs]
};

// The recurrent layers' state after so many of a feed's tokens is written to a page.
struct Save {
  Index tokens, page;
};

// What one sequence brings to a step.
struct Feed {
  std::vector<std::int32_t> tokens;
  Index position;  // of the first of them
  std::vector<std::int32_t> pages;
  Index wanted;                          // for how many of its last tokens the output is wanted
  std::vector<std::int32_t> types = {};  // one for each token, or none if all are 0
  // What an encoder cached of the sequence's source.
  std::vector<std::int32_t> source_pages = {};
  Index source_tokens = 0;
  std::vector<std::int32_t> window_pages = {};  // those that have slid out may be anything
  Index state = 0;                              // the page to go on from, unless `position` is 0
  std::vector<Save> saves = {};                 // in order
  // For `add_input`: a row for each token, end to end. It may have none.
  const float* inputs = nullptr;
  Index num_inputs = 0;
  bool is_causal = true;  // if not, its tokens all see one another, as those of a picture may
  Index adapter = 0;      // counted from 1
};

// Every argument is checked here, so nothing that a caller passes can make a kernel leave its
// buffers: the error is std::invalid_argument. One thread at a time may use a program.
class Program {
 public:
  struct Limits {
    Index threads, step_tokens, context;
  };
  // Tables and norms are kept in `weights`.
  Program(const Kernels& kernels, std::shared_ptr<Arena> weights, Width width, Limits limits);
  Program(const Program&) = delete;

  // Neighbouring row-by-row operations run together, so a buffer keeps its width for life: a row
  // then overlaps only itself.
  Index add_buffer(Index width);

  // Each token's row of its feed's `inputs`, such as the pixels of a patch. A program may have one.
  // For a feed with no inputs it is the row of `otherwise`, or else zeros.
  void add_input(View out, std::optional<View> otherwise = {});
  // `added` is an optional summand.
  void add_embed(View out, const Source& table, Lookup by, std::optional<View> added,
                 float scale = 1);
  // The same with the rows of a matrix, such as the output layer that an embedding is tied to.
  void add_embed(View out, std::shared_ptr<const PackedMatrix> table, Lookup by,
                 std::optional<View> added, float scale = 1);
  void add_norm(View out, View in, const std::vector<float>& weight, const std::vector<float>& bias,
                float epsilon, bool centered);
  // (first + second) * scale
  void add_sum(View out, View first, View second, float scale = 1);
  // activation(first) * second. The first may be one column.
  void add_product(View out, View first, View second, Activation activation);
  // In place: cap * tanh(x / cap)
  void add_soft_cap(View x, float cap);
  // Each row beside its neighbours, as many as fill `out`, with zeros beyond its sequence's ends.
  void add_unfold(View out, View in);
  // It may spoil some columns after `out` (see `Linear`), so fill a buffer from left to right.
  void add_linear(View out, View in, std::shared_ptr<const PackedMatrix> weights,
                  Activation activation, std::optional<View> residual,
                  const std::vector<Update>& updates = {});
  // The weighted sum of down(up(in)) over a token's experts, plus the residual.
  void add_experts(View out, View in, const Routing& routing,
                   std::shared_ptr<const PackedMatrix> up, Activation activation,
                   std::shared_ptr<const PackedMatrix> down, std::optional<View> residual);
  // Each channel by itself, over a token and those before it. `weights` is [channels, taps].
  void add_convolution(View out, View in, const std::vector<float>& weights,
                       std::vector<float> bias, Activation activation);
  // See `DeltaRule`. `decays` and `rates` have a column for each head of values. A head decays by
  // exp(-speed * softplus(decay)), and its rate goes through a sigmoid.
  void add_delta_rule(View out, View queries, View keys, View values, Index key_width, View decays,
                      View rates, const std::vector<float>& speeds);
  // The cosines, then the sines, of each position times `frequencies`, all times `scale`.
  void add_angles(View out, std::vector<float> frequencies, float scale);
  void add_rotary(View out, View in, View angles, Index head_width, bool interleaved);
  // A token sees those before it, through the cache. `window` is 0 for none. Returns the layer's
  // number, by which a later layer can attend to the same keys and values.
  Index add_causal_attention(View out, View queries, View keys, View values, const Scoring& scoring,
                             Index window);
  void add_shared_attention(View out, View queries, const Scoring& scoring, Index earlier);
  // A sequence must be fed at once, and nothing is cached. `Attention` explains the last two.
  void add_full_attention(View out, View queries, View keys, View values, const Scoring& scoring,
                          Index window = 0, Index ahead = 0,
                          const std::optional<RelativeScores>& relative = {});
  // An encoder caches keys and values with the one, and its decoder attends to them with the other.
  // The two programs share a cache, and add these in the same order.
  void add_write_kv(View keys, View values, Index head_width);
  void add_cross_attention(View out, View queries, Index head_width, float scale);
  // Copies the wanted rows. Later operations run on those alone.
  void add_select(View out, View in);
  // The same, with a row for each sequence.
  void add_pool(View out, View in, Pooling pooling);
  // Ends the building. A program that only caches has no output.
  void finish(std::optional<View> output, const Caches& caches);

  Index page_bytes(Group group) const {
    return std::max(own_bytes_[group], group == Group::full ? source_bytes_ : 0);
  }

  // The most that its steps can touch, as far as that is known before `finish`.
  Index scratch_bytes() const {
    const Mixture& m = mixture_;
    const Index slot_bytes = (m.inner.width + m.outer.width) * sizeof(float) + m.prepared_bytes;
    return scratch_.used_bytes() +
           limits_.step_tokens *
               (prepared_bytes_ + m.most_chosen * slot_bytes + addend_rows_.width * sizeof(float));
  }

  // Returns the output's rows, which are overwritten by the next step.
  std::pair<Rows, Index> run(const std::vector<Feed>& feeds);

 private:
  // A task takes each of a stage's row operations through so many rows, and then the next.
  static constexpr Index kRowsPerTask = 4;
  using RowOperation = std::function<void(Index row)>;
  using TeamOperation = std::function<void(Team&)>;
  // Operations that need only their own row share one job. Then comes one that needs them all.
  struct Stage {
    std::vector<RowOperation> by_row;
    TeamOperation together;
  };
  struct Layer {
    std::shared_ptr<const PackedMatrix> weights;
    Linear linear;
    const Matrix* next;
  };
  struct Token {
    std::int32_t id, position, type;
    Index span;
  };
  // Where in the cache a layer of attention keeps its keys and values.
  struct Place {
    Attention* layer;
    Group group;
    Index offset;
  };
  // What the layers of experts share. A slot is one token's turn at one expert, and slots are in
  // the order of their experts.
  struct Mixture {
    struct Choice {
      Index expert, slot;
      float weight;
    };
    Index most_chosen = 0, prepared_bytes = 0;
    Rows inner{}, outer{};  // the results of each slot's two layers
    Byte* prepared = nullptr;
    std::vector<Choice> choices;  // for each row, best first
    std::vector<Range> slots;     // of each expert
    std::vector<Index> active;    // the experts that have any
  };
  // Takes one token of one part of a recurrent layer from one state to the next.
  using Transition = std::function<void(Index row, Index part, const float* before, float* after)>;

  static float* row_of(const Rows& rows, Index row) { return rows.data + row * rows.stride; }
  Rows new_rows(Index count, Index width);
  Rows rows_of(View view) const;
  void require_unfinished() const { require(!finished_, "the program is finished"); }
  template <class T>
  const T* keep(const std::vector<T>& values) {
    if (values.empty()) return nullptr;
    T* kept = weights_->allocate<T>(values.size());
    return std::copy(values.begin(), values.end(), kept), kept;
  }
  void add_by_row(RowOperation operation);
  void add_together(TeamOperation operation);
  void add_lookup(View out, Index rows, Index columns, Lookup by, std::optional<View> added,
                  float scale, std::function<void(Index, float*)> read_row);
  Attention& new_attention(Index width, Index kv_width, const Scoring& scoring);
  Attention& new_self_attention(View out, View queries, View keys, View values,
                                const Scoring& scoring);
  void place_in_page(Attention& layer, Group group, Index& page_bytes);
  void finish_attention(const Caches& caches);
  void finish_experts();
  void add_updates(const Rows& input, Index outputs, const std::vector<Update>& updates);
  LowRank pack_low_rank(const Update& update);
  void add_recurrence(Index parts, Index part_floats, Transition transition);

  void multiply(const Layer& layer, Team& team) const;
  Span piece_of(const Attention& layer, const Span& span, Index first) const;
  void attend(const Attention& layer, const std::vector<Span>& spans, Team& team);
  void attend_fully(const Attention& layer, Team& team) const;
  void route(const Routing& routing, const float* scores, Mixture::Choice* choices) const;
  void assign_slots(Index experts, Index count);
  void multiply_slots(const PackedMatrix& weights, Rows output, Activation, Team& team) const;
  void pool(const Rows& output, const Rows& input, Pooling pooling, Team& team);
  void check_pages(Group group, const std::vector<std::int32_t>& pages, Range tokens) const;
  void check_states(const Feed& feed) const;
  void add_source(const Feed& feed, const Feed* previous, Index row);
  void begin_step(const std::vector<Feed>& feeds);

  const Kernels& kernels_;
  const CacheKernels &caching_, &uncached_;  // the second is for full attention
  const Width width_;
  const Limits limits_;

  const std::shared_ptr<Arena> weights_;
  Arena scratch_;
  std::vector<Rows> buffers_;
  std::vector<Stage> stages_;
  std::deque<Layer> linears_;
  std::deque<Attention> attentions_;
  std::vector<Place> places_;
  Mixture mixture_;
  Rows addend_rows_{};
  std::vector<const float*> addends_;  // see `Linear`
  Caches caches_;
  ByGroup<Index> own_bytes_{};
  Index source_bytes_ = 0;  // of a page of the full group, when it holds a source
  Index widest_window_ = 0;
  Index vocabulary_, types_, input_width_ = 0;
  // Each thread has room for scores, and then for one head's pages in full attention.
  Index scores_bytes_ = 0, thread_scratch_bytes_ = 0;
  Index prepared_bytes_ = 0;  // of the longest row
  Byte *prepared_ = nullptr, *thread_scratch_ = nullptr;
  // A part of a recurrent layer's state, when it is all zeros, and for each thread to work in.
  Index part_floats_ = 0;
  float *zero_state_ = nullptr, *thread_states_ = nullptr;
  std::vector<std::int32_t> consecutive_pages_;
  Rows output_{};
  bool finished_ = false, selected_ = false, needs_whole_sequences_ = false;

  // The step being run.
  std::vector<Token> tokens_;
  const std::vector<Feed>* feeds_ = nullptr;
  std::vector<Span> spans_, window_spans_, source_spans_, pieces_;
  std::vector<Index> wanted_;
  std::vector<Index> row_adapters_;  // which follow the rows through a selection
  Index rows_ = 0;
};

}  // namespace inferry
