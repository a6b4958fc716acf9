#include "ops/gemm_arguments.h"

namespace moe {

Groups checked_groups(const Call& call, const char* name, const Tensor& offsets, int64_t num_experts,
                      int64_t num_rows) {
  call.at_most("the number of experts", num_experts, kMaxExperts);
  call.at_most("the number of rows", num_rows, kMaxRows);
  call.check(name, offsets, {ScalarType::Int}, "[num_experts + 1]", {num_experts + 1});
  const Groups groups = {call.read<int32_t>(offsets), int(num_experts), int(num_rows)};
  if (!call.on_cpu()) return groups;
  const int32_t* const at = groups.offsets;
  call.require(at[0] == 0, name, " must start at 0, got ", at[0]);
  for (int expert = 0; expert < num_experts; ++expert) {
    call.require(at[expert] <= at[expert + 1], name, " must not decrease, got ", at[expert], " then ", at[expert + 1]);
  }
  call.require(at[num_experts] <= num_rows, name, " must end within the ", num_rows, " rows, got ", at[num_experts]);
  return groups;
}

bool is_transposed(const Tensor& stack) { return stack.stride(2) != 1 && stack.stride(1) == 1; }

CheckedWeights::CheckedWeights(const Call& call, const char* name, const Tensor& tensor, const OptionalTensor& scales,
                               ScalarType dtype, const char* axes, Shape shape)
    : tensor(tensor), scales(scales) {
  const bool fp8 = tensor.scalar_type() == ScalarType::Float8_e4m3fn;
  call.require(fp8 || !scales, name, " must have dtype float8_e4m3fn where ", name, "_scale is given");
  call.require(!fp8 || scales, name, " has dtype float8_e4m3fn, so ", name, "_scale must be given");
  call.check(name, tensor, {fp8 ? ScalarType::Float8_e4m3fn : dtype}, axes, shape);
  const int64_t outputs = tensor.size(1), inputs = tensor.size(2);
  call.require(tensor.numel() > 0, name, " must not be empty, got shape [", tensor.size(0), ", ", outputs, ", ", inputs,
               "]");
  call.require(outputs <= kMaxWidth && inputs <= kMaxWidth, name, " must have sides of at most ", kMaxWidth, ", got ",
               outputs, " x ", inputs);
  call.require(tensor.size(0) * std::max(outputs, inputs) <= kMaxRows, name, " must have at most ", kMaxRows,
               " rows or columns in all its experts, got ", tensor.size(0), " x ", std::max(outputs, inputs));

  if (fp8) {
    call.require(outputs % 16 == 0 && inputs % 16 == 0, name,
                 " in float8 must have sides that are multiples of 16, got ", outputs, " x ", inputs);
    call.check((std::string(name) + "_scale").c_str(), scales, {ScalarType::Float},
               "[experts, blocks of 128 outputs, blocks of 128 inputs]",
               {tensor.size(0), ceil_div(outputs, kScaleBlock), ceil_div(inputs, kScaleBlock)});
  }
}

Weights CheckedWeights::read(const Call& call) const {
  const bool in_place = scales ? tensor.is_contiguous() && reinterpret_cast<uintptr_t>(tensor.data_ptr()) % 16 == 0
                               : tensor.stride(1) == 1 || tensor.stride(2) == 1 || tensor.is_contiguous();
  const Tensor stack = in_place ? tensor : call.copy(tensor);
  const int64_t outputs = stack.size(1), inputs = stack.size(2);

  // The stride of an axis of length 1 is arbitrary, so it is given its dense value.
  const bool transposed = is_transposed(stack);
  const int strided_axis = transposed ? 2 : 1;
  return {.data = stack.data_ptr(),
          .outputs = int(outputs),
          .inputs = int(inputs),
          .transposed = transposed,
          .expert_stride = stack.size(0) > 1 ? stack.stride(0) : outputs * inputs,
          .stride = stack.size(strided_axis) > 1 ? stack.stride(strided_axis) : stack.size(3 - strided_axis),
          .scales = call.read<float>(scales)};
}

GemmOptions checked_options(const Call& call, const OptionalText& tile, bool allow_tf32, bool batch_invariant) {
  return {tile ? Tile(&named(call, "tile", kTileShapes, *tile) - kTileShapes) : Tile::kAutomatic, allow_tf32,
          batch_invariant};
}

}  // namespace moe
