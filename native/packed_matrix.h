// A linear layer's weights, packed for one instruction set. Several layers and programs may share
// them, and an embedding may look its rows up in them.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "arena.h"
#include "kernels.h"

namespace inferry {

// Some rows of a matrix that was quantized elsewhere: a `CodedRow` for each.
struct CodedRows {
  Source codes, scales;
  std::optional<Source> offsets, outer_scales, outer_minimums;
};

// Calls body(row, values) for each row of `source`, widened to floats and padded with zeros.
void for_each_row(const Kernels& kernels, const Source& source, Index threads,
                  const std::function<void(Index, float*)>& body);

// Every argument is checked, as in `Program`. It begins as all zeros, and is filled in some rows at
// a time, so that a caller need never hold them all.
class PackedMatrix {
 public:
  struct Shape {
    Index outputs, inputs;
    bool gated;  // if so, `outputs` more rows come first: output = activation(those) * the others
    Index experts = 1;  // so many layers of this shape, one after another
  };
  // See `Matrix`. Each may be empty.
  struct Adjustments {
    std::vector<float> center, spread;
    std::vector<std::int32_t> order;
  };

  PackedMatrix(const Kernels& kernels, std::shared_ptr<Arena> memory, Format format, Shape shape,
               const Adjustments& adjustments = {}, const Coding& coding = {});

  // Each row is to be packed once.
  void pack(Index first_row, const Source& rows, Index threads);
  void pack(Index first_row, const CodedRows& rows, Index threads);
  void set_bias(Index first_row, const std::vector<float>& bias);

  // Writes the weights of one output of a matrix that is not gated, as they were rounded.
  void unpack(Index row, float* out) const;

  // All that packing writes, and the adjustments that it was done with. To copy these from a
  // matrix of the same kind is as good as packing. Nothing in them is used as an index.
  std::vector<std::pair<Byte*, Index>> contents();

  const Kernels& kernels;
  const FormatKernels& format;
  const Shape shape;
  const Matrix& matrix() const { return matrix_; }
  Index expert_panels() const { return ceil_div(expert_rows(), kernels.panel_width); }

 private:
  Index expert_rows() const { return shape.outputs * (1 + shape.gated); }
  Index slot_of(Index row) const;
  void check_rows(Index first, Index count) const;
  template <class T>
  const T* keep(const std::vector<T>& values);

  std::shared_ptr<Arena> memory_;
  Matrix matrix_{};
};

}  // namespace inferry
