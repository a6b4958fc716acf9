#include "common/permute.h"

#include "ops/call.h"
#include "ops/slot_map.h"

namespace moe {
namespace {

int checked_width(const Call& call, const Tensor& matrix) {
  call.at_most("the width", matrix.size(1), kMaxWidth);
  return matrix.size(1);
}

Tensor permute(const Tensor& x_in, const Tensor& row_of_slot, const Tensor& slot_of_row) {
  const Call call("permute", "x", x_in);
  const CheckedSlotMap plan(call, row_of_slot, slot_of_row);
  const Tensor x = call.floats("x", x_in, "[the plan's tokens, width]", {plan.map.num_tokens, kAny});
  const int width = checked_width(call, x);

  Tensor rows = call.empty({plan.map.num_rows, width}, x.scalar_type());
  call.launch(
      PermuteParams{.dtype = dtype_of(x), .width = width, .map = plan.map, .x = pointer(x), .rows = pointer(rows)});
  return rows;
}

Tensor unpermute(const Tensor& rows_in, const Tensor& row_of_slot, const Tensor& slot_of_row,
                 const OptionalTensor& weights_in) {
  const Call call("unpermute", "rows", rows_in);
  const CheckedSlotMap plan(call, row_of_slot, slot_of_row);
  const SlotMap& map = plan.map;
  const Tensor rows = call.floats("rows", rows_in, "[the plan's rows, width]", {map.num_rows, kAny});
  const OptionalTensor weights = call.floats("weights", weights_in, "[the plan's tokens, k]", {map.num_tokens, map.k});
  const int width = checked_width(call, rows);

  Tensor y = call.empty({map.num_tokens, width}, rows.scalar_type());
  call.launch(UnpermuteParams{dtype_of(rows), width, map, pointer(rows), any_floats(weights), pointer(y)});
  return y;
}

// The weights' gradient is computed where `rows` is given.
std::tuple<Tensor, Tensor> unpermute_backward(const Tensor& grad_in, const Tensor& row_of_slot,
                                              const Tensor& slot_of_row, const OptionalTensor& weights_in,
                                              const OptionalTensor& rows_in, bool rows_need_grad) {
  const Call call("unpermute_backward", "grad", grad_in);
  const CheckedSlotMap plan(call, row_of_slot, slot_of_row);
  const SlotMap& map = plan.map;
  const Tensor grad = call.floats("grad", grad_in, "[tokens, width]", {map.num_tokens, kAny});
  const int width = checked_width(call, grad);
  const OptionalTensor weights = call.floats("weights", weights_in, "[tokens, k]", {map.num_tokens, map.k});
  const OptionalTensor rows = call.input("rows", rows_in, grad.scalar_type(), "[rows, width]", {map.num_rows, width});

  Tensor grad_rows = call.empty_if(rows_need_grad, {map.num_rows, width}, grad.scalar_type());
  Tensor grad_weights =
      call.empty_if(rows.has_value(), {map.num_tokens, map.k}, weights ? weights->scalar_type() : ScalarType::Float);
  call.launch(PermuteParams{dtype_of(grad), width, map, pointer(grad), any_floats(weights), pointer(grad_rows),
                            pointer(rows), any_floats(grad_weights)});
  return {grad_rows, grad_weights};
}

}  // namespace

MOE_OPERATOR(permute, "(Tensor x, Tensor row_of_slot, Tensor slot_of_row) -> Tensor");
MOE_OPERATOR(unpermute, "(Tensor rows, Tensor row_of_slot, Tensor slot_of_row, Tensor? weights) -> Tensor");
MOE_OPERATOR(unpermute_backward,
             "(Tensor grad, Tensor row_of_slot, Tensor slot_of_row, Tensor? weights, Tensor? rows, "
             "bool rows_need_grad) -> (Tensor, Tensor)");

}  // namespace moe
