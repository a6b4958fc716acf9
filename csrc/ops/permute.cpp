#include "common/permute.h"

#include "ops/call.h"
#include "ops/slot_map.h"

namespace moe {
namespace {

// Checks a matrix of `rows` rows, and returns its width.
int checked_width(const Call& call, const char* name, const Tensor& matrix, const char* axes, int64_t rows) {
  call.check_floats(name, matrix, axes, {rows, kAny});
  call.at_most("the width", matrix.size(1), kMaxWidth);
  return matrix.size(1);
}

Tensor permute(const Tensor& x, const Tensor& row_of_slot, const Tensor& slot_of_row) {
  const Call call("permute", "x", x);
  const CheckedSlotMap plan(call, row_of_slot, slot_of_row);
  const int width = checked_width(call, "x", x, "[the plan's tokens, width]", plan.tokens);

  Tensor rows = call.empty({plan.rows, width}, x.scalar_type());
  call.launch(PermuteParams{
      .dtype = dtype_of(x), .width = width, .map = plan.read(call), .x = call.read(x), .rows = pointer(rows)});
  return rows;
}

Tensor unpermute(const Tensor& rows, const Tensor& row_of_slot, const Tensor& slot_of_row,
                 const OptionalTensor& weights) {
  const Call call("unpermute", "rows", rows);
  const CheckedSlotMap plan(call, row_of_slot, slot_of_row);
  const int width = checked_width(call, "rows", rows, "[the plan's rows, width]", plan.rows);
  call.check_floats("weights", weights, "[the plan's tokens, k]", {plan.tokens, plan.k});

  Tensor y = call.empty({plan.tokens, width}, rows.scalar_type());
  call.launch(
      UnpermuteParams{dtype_of(rows), width, plan.read(call), call.read(rows), call.read_floats(weights), pointer(y)});
  return y;
}

// The weights' gradient is computed where `rows` is given.
std::tuple<Tensor, Tensor> unpermute_backward(const Tensor& grad, const Tensor& row_of_slot, const Tensor& slot_of_row,
                                              const OptionalTensor& weights, const OptionalTensor& rows,
                                              bool rows_need_grad) {
  const Call call("unpermute_backward", "grad", grad);
  const CheckedSlotMap plan(call, row_of_slot, slot_of_row);
  const int width = checked_width(call, "grad", grad, "[tokens, width]", plan.tokens);
  call.check_floats("weights", weights, "[tokens, k]", {plan.tokens, plan.k});
  call.check("rows", rows, {grad.scalar_type()}, "[rows, width]", {plan.rows, width});

  Tensor grad_rows = call.empty_if(rows_need_grad, {plan.rows, width}, grad.scalar_type());
  Tensor grad_weights =
      call.empty_if(rows.has_value(), {plan.tokens, plan.k}, weights ? weights->scalar_type() : ScalarType::Float);
  call.launch(PermuteParams{dtype_of(grad), width, plan.read(call), call.read(grad), call.read_floats(weights),
                            pointer(grad_rows), call.read(rows), any_floats(grad_weights)});
  return {grad_rows, grad_weights};
}

}  // namespace

MOE_OPERATOR(permute, "(Tensor x, Tensor row_of_slot, Tensor slot_of_row) -> Tensor");
MOE_OPERATOR(unpermute, "(Tensor rows, Tensor row_of_slot, Tensor slot_of_row, Tensor? weights) -> Tensor");
MOE_OPERATOR(unpermute_backward,
             "(Tensor grad, Tensor row_of_slot, Tensor slot_of_row, Tensor? weights, Tensor? rows, "
             "bool rows_need_grad) -> (Tensor, Tensor)");

}  // namespace moe
