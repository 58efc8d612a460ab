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

enum class Precision { fp32, bf16, int8 };
enum class Dtype { float32, float16, bfloat16 };
enum class Activation { none, relu, gelu, gelu_tanh, silu, tanh };

constexpr Index kPageTokens = 32;  // keys and values are cached in pages of this many tokens
constexpr Index kBlock = 64;       // rows of inputs are padded with zeros to a multiple of this

static constexpr Index ceil_div(Index n, Index unit) { return (n + unit - 1) / unit; }
static constexpr Index round_up(Index n, Index unit) { return ceil_div(n, unit) * unit; }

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

// Weights, packed in panels of `Kernels::panel_width` outputs: see kernels/weights.h.
struct Matrix {
  Byte* data;
  Index inputs, panels;
  // Optional, `inputs` long. The packed weights are (W - center) / spread, which rounds far better
  // when W has a large common part; the input is corrected so that the product stays the same.
  const float* center;
  const float* spread;
};

struct Panel {
  const Matrix& matrix;
  Index index;
};

// output = activation(input @ matrix + bias) + residual. In a gated layer the second half of each
// panel multiplies the first, activated half. Output and residual rows are padded to kBlock.
struct Linear {
  Matrix matrix;
  const Byte* input;  // rows that `prepare` has converted
  Index input_stride;
  Rows output, residual;
  Activation activation;
  bool gated;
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

// Attention over one layer's share of the cache.
struct Attention {
  Rows queries, keys, values, output;
  Index heads, kv_heads, head_width;
  Index window;  // how many keys a query sees, its own the last. With 0 it sees all, later ones too
  float scale;
  // Optional. For each head, what is added to the unscaled score of a key that lies -reach to reach
  // tokens after its query. Keys further off get the nearer end.
  const float* bias;
  Index reach;
  Byte* cache;  // this layer's part of page 0
  Index page_bytes, head_bytes;
};

// Consecutive tokens of one sequence, and the keys that the last of them can reach.
struct Span {
  Index row, tokens, position;
  const std::int32_t* pages;
  Index keys;
};

struct Draw {
  double temperature;  // 0 takes the most likely token
  double top_k;        // 0 for no limit
  double top_p, min_p;
  double uniform;  // the random number, in [0, 1)
};

// The kernels that depend on the precision.
struct PrecisionKernels {
  Index (*matrix_bytes)(Index inputs, Index panels);
  Index (*prepared_bytes)(Index inputs);
  // Packs one output's weights. `row` is padded to kBlock with zeros, and is overwritten.
  void (*pack)(const Matrix&, Index slot, float* row, float bias);
  void (*prepare)(const Matrix&, const float* row, Byte* prepared);
  // `upcoming` is the weights that this thread expects to read next: they are prefetched.
  void (*linear)(const Linear&, Range rows, Index panel, Panel upcoming);

  Index (*cached_head_bytes)(Index head_width);
  Index (*attention_scratch_bytes)(Index head_width, Index context);
  void (*remember)(const Attention&, const Span&, Index token);
  void (*remember_all)(const Attention&, const Span&, Index kv_head);  // from position 0
  void (*attend)(const Attention&, const Span&, Index kv_head, Byte* scratch);
};

struct Kernels {
  const char* name;
  Index panel_width;
  PrecisionKernels by_precision[3];

  void (*read_row)(const Source&, Index row, float* out);
  void (*round_to_bfloat16)(const float* in, Index count, std::uint16_t* out);
  void (*norm)(const Norm&, const float* in, Index width, float* out);
  // `angles` holds `pairs` cosines, then as many sines.
  void (*rotate)(const Rotary&, const float* angles, const float* in, Index width, float* out);
  // Returns -1 if the logits hold no distribution. `scratch` is `count` padded to kBlock.
  Index (*draw)(const Draw&, const float* logits, Index count, float* scratch);
};

}  // namespace inferry
