// Moving rows. Where `slot_of_row` has two axes, it is `slot_of_place`, and the rows are a capacity buffer.
#include "common/permute.h"

#include "ops/call.h"
#include "ops/slot_map.h"

namespace moe {
namespace {

bool has_places(const Tensor& slot_of_row) { return slot_of_row.dim() == 2; }

int checked_width(const Call& call, const Tensor& tensor) {
  const int64_t width = tensor.size(tensor.dim() - 1);
  call.at_most("the width", width, kMaxWidth);
  return width;
}

void check_rows(const Call& call, const Tensor& rows, const Tensor& slot_of_row, int64_t width) {
  if (has_places(slot_of_row)) {
    call.check_floats("buf", rows, "[the plan's experts, places, width]",
                      {slot_of_row.size(0), slot_of_row.size(1), width});
  } else {
    call.check_floats("rows", rows, "[the plan's rows, width]", {slot_of_row.size(0), width});
  }
}

Tensor empty_rows(const Call& call, const Tensor& slot_of_row, int width, ScalarType dtype) {
  return has_places(slot_of_row) ? call.empty({slot_of_row.size(0), slot_of_row.size(1), width}, dtype)
                                 : call.empty({slot_of_row.size(0), width}, dtype);
}

Tensor permute(const Tensor& x, const Tensor& row_of_slot, const Tensor& slot_of_row) {
  const Call call(has_places(slot_of_row) ? "capacity_scatter" : "permute", "x", x);
  const CheckedSlotMap plan(call, row_of_slot, slot_of_row, has_places(slot_of_row));
  call.check_floats("x", x, "[the plan's tokens, width]", {plan.tokens, kAny});
  const int width = checked_width(call, x);

  Tensor rows = empty_rows(call, slot_of_row, width, x.scalar_type());
  call.launch(PermuteParams{
      .dtype = dtype_of(x), .width = width, .map = plan.read(call), .x = call.read(x), .rows = pointer(rows)});
  return rows;
}

Tensor unpermute(const Tensor& rows, const Tensor& row_of_slot, const Tensor& slot_of_row,
                 const OptionalTensor& weights) {
  const bool places = has_places(slot_of_row);
  const Call call(places ? "capacity_gather" : "unpermute", places ? "buf" : "rows", rows);
  const CheckedSlotMap plan(call, row_of_slot, slot_of_row, places);
  check_rows(call, rows, slot_of_row, kAny);
  const int width = checked_width(call, rows);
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
  const CheckedSlotMap plan(call, row_of_slot, slot_of_row, has_places(slot_of_row));
  call.check_floats("grad", grad, "[tokens, width]", {plan.tokens, kAny});
  const int width = checked_width(call, grad);
  call.check_floats("weights", weights, "[tokens, k]", {plan.tokens, plan.k});
  if (rows) check_rows(call, *rows, slot_of_row, width);
  call.require(!rows || rows->scalar_type() == grad.scalar_type(), "rows must have the dtype of grad");

  const ScalarType dtype = grad.scalar_type();
  Tensor grad_rows = rows_need_grad ? empty_rows(call, slot_of_row, width, dtype) : call.empty({0}, dtype);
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
