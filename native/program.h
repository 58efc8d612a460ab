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

namespace inferry {

// Some columns of a buffer.
struct View {
  Index buffer, offset, width;
};

// Which of a token's numbers picks its row of an embedding.
enum class Lookup { token, position, type };

// How a sequence's rows become one. `weighted_mean` weighs each by its position, counted from 1.
enum class Pooling { first, last, max, mean, sum_over_root, weighted_mean };

struct Scoring {
  Index head_width;
  float scale;
  std::optional<Source> bias;  // [heads, 2 * reach + 1]: see `Attention`
};

// What one sequence brings to a step.
struct Feed {
  std::vector<std::int32_t> tokens;
  Index position;  // of the first of them
  std::vector<std::int32_t> pages;
  Index wanted;                          // for how many of its last tokens the output is wanted
  std::vector<std::int32_t> types = {};  // one for each token, or none if all are 0
  // What an encoder remembered of the sequence's source.
  std::vector<std::int32_t> source_pages = {};
  Index source_tokens = 0;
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

  // `added` is an optional summand.
  void add_embed(View out, const Source& table, Lookup by, std::optional<View> added,
                 float scale = 1);
  // The same with the rows of a matrix, such as the output layer that an embedding is tied to.
  void add_embed(View out, std::shared_ptr<const PackedMatrix> table, Lookup by,
                 std::optional<View> added, float scale = 1);
  void add_norm(View out, View in, const std::vector<float>& weight, const std::vector<float>& bias,
                float epsilon, bool centered);
  void add_sum(View out, View first, View second);
  // It may spoil some columns after `out` (see `Linear`), so fill a buffer from left to right.
  void add_linear(View out, View in, std::shared_ptr<const PackedMatrix> weights,
                  Activation activation, std::optional<View> residual);
  // The cosines, then the sines, of each position times `frequencies`, all times `scale`.
  void add_angles(View out, std::vector<float> frequencies, float scale);
  void add_rotary(View out, View in, View angles, Index head_width, bool interleaved);
  // A token sees those before it, through the cache. `window` is 0 for none.
  void add_causal_attention(View out, View queries, View keys, View values, const Scoring& scoring,
                            Index window);
  // A sequence must be fed at once, and nothing is cached. `Attention` explains the last two.
  void add_full_attention(View out, View queries, View keys, View values, const Scoring& scoring,
                          Index window = 0, Index ahead = 0);
  // An encoder caches keys and values with the one, and its decoder attends to them with the other.
  // The two programs share a cache, and add these in the same order.
  void add_remember(View keys, View values, Index head_width);
  void add_cross_attention(View out, View queries, Index head_width, float scale);
  // Copies the wanted rows. Later operations run on those alone.
  void add_select(View out, View in);
  // The same, with a row for each sequence.
  void add_pool(View out, View in, Pooling pooling);
  // Ends the building. A program that only remembers has no output.
  void finish(std::optional<View> output, std::shared_ptr<Cache> cache);

  Index page_bytes() const { return std::max(own_bytes_, source_bytes_); }

  // Returns the output's rows, which are overwritten by the next step.
  std::pair<Rows, Index> run(const std::vector<Feed>& feeds);

 private:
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

  static float* row_of(const Rows& rows, Index row) { return rows.data + row * rows.stride; }
  Rows rows_of(View view) const;
  const float* keep(const std::vector<float>& values);
  void add_by_row(RowOperation operation);
  void add_together(TeamOperation operation);
  void add_lookup(View out, Index rows, Index columns, Lookup by, std::optional<View> added,
                  float scale, std::function<void(Index, float*)> read_row);
  Attention& new_attention(Index width, Index kv_width, const Scoring& scoring);
  Attention& new_self_attention(View out, View queries, View keys, View values,
                                const Scoring& scoring);
  void place_in_page(Attention& layer, Index& page_bytes);

  void multiply(const Layer& layer, Team& team) const;
  Span piece_of(const Attention& layer, const Span& span, Index first) const;
  void attend(const Attention& layer, const std::vector<Span>& spans, Team& team);
  void attend_fully(const Attention& layer, Team& team) const;
  void pool(const Rows& output, const Rows& input, Pooling pooling, Team& team);
  void check_pages(const std::vector<std::int32_t>& pages, Index tokens) const;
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
  std::vector<std::pair<Attention*, Index>> page_offsets_;
  std::shared_ptr<Cache> cache_;            // set once the program is finished
  Index own_bytes_ = 0, source_bytes_ = 0;  // of a page, in either use
  Index vocabulary_, types_;
  // Each thread has room for scores, and then for one head's pages in full attention.
  Index scores_bytes_ = 0, thread_scratch_bytes_ = 0;
  Byte *prepared_ = nullptr, *thread_scratch_ = nullptr;
  std::vector<std::int32_t> consecutive_pages_;
  Rows output_{};
  bool selected_ = false, needs_whole_sequences_ = false;

  // The step being run.
  std::vector<Token> tokens_;
  std::vector<Span> spans_, source_spans_, pieces_;
  std::vector<Index> wanted_;
  Index rows_ = 0;
};

}  // namespace inferry
