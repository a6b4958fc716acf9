// The arguments that grouped_gemm and fused_experts share, checked.
#pragma once

#include <string>

#include "common/grouped_gemm.h"
#include "ops/call.h"

namespace moe {

Groups checked_groups(const Call& call, const char* name, const Tensor& offsets, int64_t num_experts, int64_t num_rows);

struct CheckedWeights {
  CheckedWeights(const Call& call, const char* name, const Tensor& tensor, const OptionalTensor& scales,
                 ScalarType dtype, const char* axes, Shape shape);

  // Weights with a contiguous axis are read where they lie; others are copied.
  Weights read(const Call& call) const;

  const Tensor& tensor;
  const OptionalTensor& scales;
};

// Whether a stack of matrices has its middle axis contiguous, and not its last. Its gradient then does too.
bool is_transposed(const Tensor& stack);

GemmOptions checked_options(const Call& call, const OptionalText& tile, bool allow_tf32, bool batch_invariant = false);

// The entry of `table` with the given name.
template <typename Entry, size_t N>
const Entry& named(const Call& call, const char* argument, const Entry (&table)[N], const std::string& name) {
  for (const Entry& entry : table) {
    if (name == entry.name) return entry;
  }
  std::string names;
  for (const Entry& entry : table) names.append(entry.name).append(", ");
  call.require(false, argument, " must be one of ", names, "got '", name, "'");
  return table[0];
}

}  // namespace moe
