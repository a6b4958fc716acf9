#include "common/grouped_gemm.h"

#include "ops/gemm_arguments.h"

namespace moe {
namespace {

Tensor grouped_gemm(const Tensor& rows, const Tensor& w, const Tensor& offsets, const OptionalTensor& bias,
                    const OptionalTensor& w_scale, const OptionalText& tile, bool allow_tf32, bool batch_invariant) {
  const Call call("grouped_gemm", "rows", rows);
  call.check_floats("rows", rows, "[rows, in]", {kAny, kAny});
  const ScalarType dtype = rows.scalar_type();
  const CheckedWeights weights(call, "w", w, w_scale, dtype, "[experts, out, the width of rows]",
                               {kAny, kAny, rows.size(1)});
  const Groups groups = checked_groups(call, "offsets", offsets, w.size(0), rows.size(0));
  call.check("bias", bias, {dtype}, "[experts, out]", {w.size(0), w.size(1)});
  const GemmOptions options = checked_options(call, tile, allow_tf32, batch_invariant);

  Tensor out = call.empty({rows.size(0), w.size(1)}, dtype);
  call.launch(GroupedGemmParams{dtype_of(rows), groups, call.read(rows), weights.read(call), call.read(bias),
                                pointer(out), options});
  return out;
}

// The groups of an operator that has no weights to say how many experts there are.
Groups groups_of(const Call& call, const Tensor& offsets, const Tensor& rows) {
  call.require(offsets.numel() > 1, "offsets must have at least 2 entries, got ", offsets.numel());
  call.at_most("the width", rows.size(1), kMaxWidth);
  return checked_groups(call, "offsets", offsets, offsets.numel() - 1, rows.size(0));
}

Tensor grouped_outer(const Tensor& left, const Tensor& right, const Tensor& offsets, const OptionalText& tile,
                     bool allow_tf32) {
  const Call call("grouped_outer", "left", left);
  call.check_floats("left", left, "[rows, width]", {kAny, kAny});
  call.check("right", right, {left.scalar_type()}, "[rows, width]", {left.size(0), kAny});
  call.at_most("the width of right", right.size(1), kMaxWidth);
  const Groups groups = groups_of(call, offsets, left);
  call.at_most("experts * the width of left", groups.num_experts * left.size(1), kMaxRows);
  const GemmOptions options = checked_options(call, tile, allow_tf32);

  Tensor out = call.empty({groups.num_experts, left.size(1), right.size(1)}, left.scalar_type());
  if (out.numel() == 0) return out;
  call.launch(GroupedOuterParams{dtype_of(left), groups, call.read(left), call.read(right), int(left.size(1)),
                                 int(right.size(1)), pointer(out), options});
  return out;
}

Tensor grouped_sum(const Tensor& rows, const Tensor& offsets) {
  const Call call("grouped_sum", "rows", rows);
  call.check_floats("rows", rows, "[rows, width]", {kAny, kAny});
  const Groups groups = groups_of(call, offsets, rows);

  Tensor out = call.empty({groups.num_experts, rows.size(1)}, rows.scalar_type());
  call.launch(GroupedSumParams{dtype_of(rows), groups, call.read(rows), int(rows.size(1)), pointer(out)});
  return out;
}

}  // namespace

MOE_OPERATOR(grouped_gemm,
             "(Tensor rows, Tensor w, Tensor offsets, Tensor? bias, Tensor? w_scale, str? tile, bool allow_tf32, "
             "bool batch_invariant=False) -> Tensor");
MOE_OPERATOR(grouped_outer, "(Tensor left, Tensor right, Tensor offsets, str? tile, bool allow_tf32) -> Tensor");
MOE_OPERATOR(grouped_sum, "(Tensor rows, Tensor offsets) -> Tensor");

}  // namespace moe
