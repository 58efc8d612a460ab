// What the kernels offer. The sources in kernels/ are compiled once per instruction set, and each
// copy fills one `Kernels` table. Kernels trust their arguments: `Program` checks them.
//
// Every kernel keeps one rule: a row's result depends on that row alone, and each sum runs in one
// fixed order. That is why batching, chunking and threading never change a bit of an answer.
#pragma once

#include <cstddef>
#include <cstdint>

namespace inferry {

using Index = std::ptrdiff_t;
using Byte = unsigned char;

enum class Dtype { float32, float16, bfloat16, uint8, int8 };
// `clamped_swiglu` is gpt-oss's. In a gated layer it also clamps the other factor, and adds 1.
enum class Activation { none, relu, gelu, gelu_tanh, silu, tanh, sigmoid, clamped_swiglu };

// How a matrix keeps its weights. Each has a file in kernels/formats/.
enum class Format {
  // Rounded here, from floats.
  fp32,
  bf16,
  int8,
  int6,
  int4,
  // Quantized elsewhere, and kept as they came: the bits of a code, and how many share a scale.
  codes4,
  codes4_by16,
  table4,
  codes5,
  codes6_by16,
  codes8,
};
constexpr int kFormats = int(Format::codes8) + 1;

// How the cache keeps keys and values. With int8, embeddings and full attention stay in bf16.
enum class Width { fp32, bf16, int8 };

constexpr Index kMaxWidth = 1 << 24;
constexpr Index kPageTokens = 32;    // keys and values are cached in pages of this many tokens
constexpr Index kBlock = 64;         // rows of inputs are padded with zeros to a multiple of this
constexpr Index kGroup = 256;        // how many inputs an integer format rounds to one scale
constexpr Index kMostTileRows = 32;  // a kernel may read this many prepared rows beyond the last

static constexpr Index ceil_div(Index n, Index unit) { return (n + unit - 1) / unit; }
static constexpr Index round_up(Index n, Index unit) { return ceil_div(n, unit) * unit; }
static constexpr Index size_of(Dtype dtype) {
  return dtype == Dtype::float32 ? 4 : dtype == Dtype::uint8 || dtype == Dtype::int8 ? 1 : 2;
}

struct Range {
  Index begin, end;
};

// Rows of floats, a token each.
struct Rows {
  float* data;
  Index stride, width;
};

// A matrix as a checkpoint stores it. Strides count elements.
struct Source {
  const void* data;
  Dtype dtype;
  Index rows, columns, row_stride, column_stride;
};

// What the codes of a matrix that was quantized elsewhere mean:
//
//   weight = scale * (level - zero) - minimum
//
// A block of neighbouring weights shares all but the level. That is the code itself, or in `table4`
// its entry in `levels`.
struct Coding {
  enum class Offsets { none, minimums, zeros };  // what each block has beside its scale

  // Of scales and minimums. With int8, each is multiplied by a float16 that kGroup weights share.
  Dtype dtype;
  Offsets offsets;
  int zero;  // is added to a block's own
  std::int8_t levels[16];
};

// One output's quantized weights. The arrays after `codes` have an element for each block, or for
// each kGroup weights, and are there only if the `Coding` calls for them.
struct CodedRow {
  const std::uint8_t* codes;
  const void *scales, *offsets;
  const std::uint16_t *outer_scales, *outer_minimums;
};

// Weights, packed in panels of `Kernels::panel_width` outputs: see kernels/tile.h.
struct Matrix {
  Byte* data;
  Index inputs, panels;
  float *scales, *biases;  // of each output
  Coding coding;
  // Optional, `inputs` long each, and undone on the inputs, so that the product stays the same. The
  // weights are packed as (W - center) / spread, which round far better
  // without a large common part, and when no column stands out.
  const float *center, *spread;
  const std::int32_t* order;  // optional: the input that each column is for
};

struct Panel {
  const Matrix& matrix;
  Index index;
};

// output = activation(input @ matrix + bias) + residual. In a gated layer the second half of each
// panel multiplies the first, activated half. Whole panels are written, so up to
// kMostOverrun columns after the output are overwritten, and as many after the residual are read.
constexpr Index kMostOverrun = 31;
struct Linear {
  Matrix matrix;
  const Byte* input;  // rows that `prepare` has converted
  Index input_stride;
  Rows output, residual;
  Activation activation;
  bool gated;
  Index first_panel = 0;  // the one that gives the output's first columns
  // Optional: for each row, nothing, or what is added before the activation. In a gated layer the
  // other factor's follow the gate's.
  const float* const* addends = nullptr;
};

// An adapter's share of a layer: up @ (down @ input). Its weights lie in the order of their use, in
// blocks of kRanks by kRankColumns: `down` rank by rank, and then `up` column by column. In
// bfloat16, two ranks share each lane.
constexpr Index kRanks = 4, kRankColumns = 16, kMostRank = 1024;
struct LowRank {
  const Byte* weights;
  bool is_exact;  // float32, rather than bfloat16
  Index rank;
};

struct Norm {
  const float* weight;
  const float* bias;  // optional
  Index width;        // a row is normalised in runs of this many values
  float epsilon;
  bool centered;  // LayerNorm if set, else RMSNorm
};

struct Rotary {
  Index head_width;
  Index pairs;       // the first 2 * pairs values of each head are rotated
  bool interleaved;  // a pair is two neighbours, rather than one value from each half
};

// One token of a causal convolution, over some channels. Its state is the `taps - 1` inputs before.
struct Convolution {
  const float *weights, *bias;  // the weights have a row for each tap, oldest first
  Index taps, stride;
  Activation activation;
};

// One token of the gated delta rule, for one head. Its state is a matrix that maps keys to values:
//
//   state = decay * state + key * rate * (value - decay * key @ state),  output = query @ state
struct DeltaRule {
  const float *query, *key, *value;
  Index key_width, value_width;
  float decay, rate;
};
constexpr Index kStateColumns = 64;  // a state's columns are padded to a multiple of this

// Attention over one layer's share of the cache.
struct Attention {
  Rows queries, keys, values, output;
  Index heads, kv_heads, head_width;
  // A query sees `window` keys up to its own, and `ahead` after it. A window of 0 shows it all.
  Index window, ahead;
  float scale;
  // Optional. For each head, what is added to the unscaled score of a key that lies -reach to reach
  // tokens after its query. Keys further off get the nearer end.
  const float* bias;
  Index reach;
  // Optional, and also by distance: the column of a head in `by_query` and in `by_key` whose
  // values, in the query's row and in the key's, are added to the unscaled score.
  const std::int32_t* buckets;
  Rows by_query, by_key;
  float cap;           // if not 0, a scaled score becomes cap * tanh(score / cap)
  const float* sinks;  // optional: for each head, one more scaled score, whose value is zero
  Byte* cache;         // this layer's part of page 0
  Index page_bytes, head_bytes;
};

// Consecutive tokens of one sequence, and the keys that the last of them can reach.
struct Span {
  Index row, tokens, position;
  const std::int32_t* pages;
  Index keys;
  Index ahead = 0;  // how many later keys each token sees, beyond those that its layer shows
};

struct Draw {
  double temperature;  // 0 takes the most likely token
  double top_k;        // 0 for no limit
  double top_p, min_p;
  double uniform;  // the random number, in [0, 1)
};

struct FormatKernels {
  Index block;  // how many weights share a scale in a `CodedRow`. 0 if the format packs floats
  Index (*matrix_bytes)(const Matrix&);
  Index (*prepared_bytes)(Index inputs);
  // One of these packs an output's weights. `row` is padded to kBlock with zeros, and overwritten.
  void (*pack)(const Matrix&, Index slot, float* row);
  void (*pack_codes)(const Matrix&, Index slot, const CodedRow&);
  // Gives back the group of them that starts at `begin`, still to be multiplied by their `scales`.
  void (*unpack)(const Matrix&, Index slot, Index begin, float* group);
  void (*prepare)(const Matrix&, const float* row, Byte* prepared);
  // `upcoming` is the weights that this thread expects to read next, which may be prefetched.
  void (*linear)(const Linear&, Range rows, Index panel, Panel upcoming);
};

struct CacheKernels {
  Index attention_rows;  // how many query heads, over all its tokens, suit one call of `attend`
  Index (*cached_head_bytes)(Index head_width);
  Index (*attention_scratch_bytes)(Index head_width, Index context);
  void (*write_kv)(const Attention&, const Span&, Index token);
  void (*write_all_kv)(const Attention&, const Span&, Index kv_head);  // from position 0
  void (*attend)(const Attention&, const Span&, Index kv_head, Byte* scratch);
};

struct Kernels {
  const char* name;
  Index panel_width;
  FormatKernels formats[kFormats];
  CacheKernels caches[3];  // by `Width`

  void (*read_row)(const Source&, Index row, float* out);
  void (*round_to_bfloat16)(const float* in, Index count, std::uint16_t* out);
  void (*norm)(const Norm&, const float* in, Index width, float* out);
  // `angles` holds `pairs` cosines, then as many sines.
  void (*rotate)(const Rotary&, const float* angles, const float* in, Index width, float* out);
  // activation(x) * y. With `repeats`, x is one value.
  void (*multiply)(Activation, const float* x, bool repeats, const float* y, Index width,
                   float* out);
  void (*add_scaled)(const float* x, float scale, Index width, float* sum);
  void (*low_rank)(const LowRank&, Rows in, Index count, Rows out);
  void (*soft_cap)(float cap, Index width, float* x);
  // These read the state `before`, and write the state `after`, which may be the same.
  void (*convolve)(const Convolution&, const float* in, Index width, const float* before,
                   float* after, float* out);
  void (*delta_rule)(const DeltaRule&, const float* before, float* after, float* out);
  // Returns -1 if the logits hold no distribution. `scratch` is `count` padded to kBlock.
  Index (*draw)(const Draw&, const float* logits, Index count, float* scratch);
};

}  // namespace inferry
