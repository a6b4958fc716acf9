#include "common/experts.h"

#include <torch/csrc/stable/ops.h>

#include "ops/gemm_arguments.h"
#include "ops/slot_map.h"

namespace moe {
namespace {

constexpr struct {
  const char* name;
  Activation activation;
} kActivations[] = {
    {"swiglu", {Curve::kSwish, Gating::kHalves}},
    {"geglu", {Curve::kGelu, Gating::kHalves}},
    {"geglu_tanh", {Curve::kGeluTanh, Gating::kHalves}},
    {"swiglu_oai", {Curve::kSwish, Gating::kInterleaved, 1.702f, 7, 1}},
    {"relu", {Curve::kRelu, Gating::kNone}},
    {"relu2", {Curve::kRelu2, Gating::kNone}},
    {"gelu", {Curve::kGelu, Gating::kNone}},
    {"gelu_tanh", {Curve::kGeluTanh, Gating::kNone}},
};

Activation checked_activation(const Call& call, const std::string& name, std::optional<double> limit) {
  Activation activation = named(call, "activation", kActivations, name).activation;
  if (limit) {
    call.require(activation.gating != Gating::kNone, "limit needs a gated activation, got '", name, "'");
    call.require(float(*limit) > 0, "limit must be positive, got ", *limit);
    activation.limit = *limit;
  }
  return activation;
}

// What both directions take, in the order of their schemas.
struct Arguments {
  const Tensor &x, &weights, &w_up, &w_down;
  const OptionalTensor &b_up, &b_down;
  const Tensor &offsets, &row_of_slot, &slot_of_row;
  const std::string& activation;
  std::optional<double> limit;
  const OptionalText& tile;
  bool allow_tf32;
  bool batch_invariant = false;
  OptionalTensor w_up_scale = {}, w_down_scale = {};
};

// Checks every argument, and then reads them.
ExpertsInputs checked_inputs(const Call& call, const Arguments& in) {
  const Activation activation = checked_activation(call, in.activation, in.limit);
  const CheckedSlotMap plan(call, in.row_of_slot, in.slot_of_row);
  call.check_floats("x", in.x, "[the tokens that were routed, d]", {plan.tokens, kAny});
  call.check_floats("weights", in.weights, "[tokens, k]", {plan.tokens, plan.k});
  const ScalarType dtype = in.x.scalar_type();
  const int64_t d = in.x.size(1);
  const CheckedWeights down(call, "w_down", in.w_down, in.w_down_scale, dtype, "[experts, the width of x, n]",
                            {kAny, d, kAny});
  const int64_t experts = in.w_down.size(0), pre_width = activation.inputs() * in.w_down.size(2);
  const CheckedWeights up(call, "w_up", in.w_up, in.w_up_scale, dtype,
                          activation.inputs() == 2 ? "[experts, 2n, d]" : "[experts, n, d]", {experts, pre_width, d});
  const Groups groups = checked_groups(call, "plan.offsets", in.offsets, experts, plan.rows);
  call.check("b_up", in.b_up, {dtype}, "[experts, the rows of w_up]", {experts, pre_width});
  call.check("b_down", in.b_down, {dtype}, "[experts, d]", {experts, d});
  const GemmOptions options = checked_options(call, in.tile, in.allow_tf32, in.batch_invariant);

  return {dtype_of(in.x), groups,          plan.read(call),    call.read(in.x),      call.read_floats(in.weights),
          up.read(call),  down.read(call), call.read(in.b_up), call.read(in.b_down), activation,
          options};
}

// Returns the output and, if it is to be kept, the pre-activation.
std::tuple<Tensor, Tensor> fused_experts(const Tensor& x, const Tensor& weights, const Tensor& w_up,
                                         const Tensor& w_down, const OptionalTensor& b_up, const OptionalTensor& b_down,
                                         const Tensor& offsets, const Tensor& row_of_slot, const Tensor& slot_of_row,
                                         const Text& activation, std::optional<double> limit, const OptionalText& tile,
                                         bool allow_tf32, bool batch_invariant, const OptionalTensor& w_up_scale,
                                         const OptionalTensor& w_down_scale, bool keep_pre) {
  const Call call("fused_experts", "x", x);
  const ExpertsInputs inputs =
      checked_inputs(call, {x, weights, w_up, w_down, b_up, b_down, offsets, row_of_slot, slot_of_row, activation,
                            limit, tile, allow_tf32, batch_invariant, w_up_scale, w_down_scale});

  Tensor y = call.empty({x.size(0), x.size(1)}, x.scalar_type());
  Tensor pre = call.empty_if(keep_pre, {slot_of_row.size(0), w_up.size(1)}, x.scalar_type());
  call.launch(ExpertsForwardParams{inputs, pointer(pre), pointer(y)});
  return {y, pre};
}

// Returns the gradients of the first six arguments, each where `wanted` says so.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> fused_experts_backward(
    const Tensor& x, const Tensor& weights, const Tensor& w_up, const Tensor& w_down, const OptionalTensor& b_up,
    const OptionalTensor& b_down, const Tensor& offsets, const Tensor& row_of_slot, const Tensor& slot_of_row,
    const Text& activation, std::optional<double> limit, const OptionalText& tile, bool allow_tf32, const Tensor& pre,
    const Tensor& grad_y, const std::vector<int64_t>& wanted) {
  const Call call("fused_experts_backward", "x", x);
  const ExpertsInputs inputs = checked_inputs(call, {x, weights, w_up, w_down, b_up, b_down, offsets, row_of_slot,
                                                     slot_of_row, activation, limit, tile, allow_tf32});
  const ScalarType dtype = x.scalar_type();
  call.check("pre", pre, {dtype}, "[rows, the rows of w_up]", {slot_of_row.size(0), w_up.size(1)});
  call.check("grad_y", grad_y, {dtype}, "[tokens, d]", {x.size(0), x.size(1)});
  call.require(wanted.size() == 6, "wanted must have 6 entries, got ", wanted.size());

  const auto gradient_like = [&](bool want, const Tensor& w) {
    if (!want || !is_transposed(w)) return call.empty_if(want, {w.size(0), w.size(1), w.size(2)}, dtype);
    return torch::stable::transpose(call.empty({w.size(0), w.size(2), w.size(1)}, dtype), 1, 2);
  };
  Tensor grad_x = call.empty_if(wanted[0], {x.size(0), x.size(1)}, dtype);
  Tensor grad_weights = call.empty_if(wanted[1], {weights.size(0), weights.size(1)}, weights.scalar_type());
  Tensor grad_up = gradient_like(wanted[2], w_up), grad_down = gradient_like(wanted[3], w_down);
  Tensor grad_b_up = call.empty_if(wanted[4], {w_up.size(0), w_up.size(1)}, dtype);
  Tensor grad_b_down = call.empty_if(wanted[5], {w_up.size(0), x.size(1)}, dtype);
  call.launch(ExpertsBackwardParams{inputs, call.read(pre), call.read(grad_y), pointer(grad_x),
                                    any_floats(grad_weights), pointer(grad_up), pointer(grad_down), pointer(grad_b_up),
                                    pointer(grad_b_down)});
  return {grad_x, grad_weights, grad_up, grad_down, grad_b_up, grad_b_down};
}

}  // namespace

#define SHARED_ARGUMENTS                                                                                  \
  "(Tensor x, Tensor weights, Tensor w_up, Tensor w_down, Tensor? b_up, Tensor? b_down, Tensor offsets, " \
  "Tensor row_of_slot, Tensor slot_of_row, str activation, float? limit, str? tile, bool allow_tf32, "

MOE_OPERATOR(fused_experts, SHARED_ARGUMENTS
             "bool batch_invariant, Tensor? w_up_scale, Tensor? w_down_scale, bool keep_pre) -> (Tensor, Tensor)");
MOE_OPERATOR(fused_experts_backward, SHARED_ARGUMENTS
             "Tensor pre, Tensor grad_y, int[] wanted) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");

}  // namespace moe
