// The whole of routing as one operator: gate, drop and plan. moe_kernels/ops/route.py documents the arguments.
#include <algorithm>

#include "ops/gate.h"

namespace moe {
namespace {

enum class Selection { kTopK, kGumbel, kGumbelSecond, kSinkhorn };

// Checks what both passes take. Leaves the tensors to the caller.
Gate gate_of(const Call& call, const CheckedLogits& checked, int64_t k, const std::string& normalize, double scale,
             OptionalInt loss_group_size, double balance_coef, double z_coef, double entropy_coef) {
  const int tokens = checked.tokens;
  const int groups = count_groups(call, "loss_group_size", tokens, loss_group_size);
  return {.k = int(k),
          .normalize = option<Normalize>(call, "normalize", normalize, {"none", "before_drop", "after_drop"}),
          .scale = float(scale),
          .num_groups = groups,
          .group_tokens = tokens / std::max(groups, 1),
          .balance_coef = float(balance_coef),
          .z_coef = float(z_coef),
          .entropy_coef = float(entropy_coef)};
}

// Returns how many experts stay open to a token.
int set_expert_groups(const Call& call, GateParams& gate, int experts, OptionalInt groups, OptionalInt kept,
                      OptionalInt top) {
  call.require(groups || !(kept || top), "groups_kept and group_top need expert_groups");
  if (!groups) return experts;
  call.require(*groups > 0 && experts % *groups == 0, "expert_groups must be a positive divisor of the number of ",
               "experts, ", experts, ", got ", *groups);
  call.at_most("expert_groups", *groups, kMaxExpertGroups);
  check_range(call, "groups_kept", kept.value_or(*groups), 1, *groups);
  gate.expert_groups = *groups;
  gate.groups_kept = kept.value_or(*groups);
  const int size = experts / *groups, open = gate.groups_kept * size;
  call.require(gate.k <= open, "k must be at most the ", open, " experts of groups_kept groups, got ", gate.k);
  if (top) check_range(call, "group_top", *top, 1, size);
  gate.group_top = top.value_or(std::max(1, gate.k / gate.groups_kept));
  return open;
}

std::vector<Tensor> route(const Tensor& logits, int64_t k, const Text& score, const Text& normalize, double scale,
                          const OptionalTensor& bias, const OptionalTensor& mask, OptionalInt capacity,
                          const Text& priority_name, OptionalInt capacity_group_size, OptionalInt loss_group_size,
                          const OptionalTensor& choices, const OptionalTensor& noise, double logit_std,
                          const Text& selection_name, const OptionalTensor& gumbel, int64_t sinkhorn_iterations,
                          OptionalInt expert_groups, OptionalInt groups_kept, OptionalInt group_top, double top_p,
                          double keep_threshold, int64_t prefix_slack, int64_t reroute, bool pool_capacity,
                          const OptionalTensor& exempt, bool route_masked, const Text& loss_counts, double balance_coef,
                          double z_coef, double entropy_coef) {
  const Call call("route", "logits", logits);
  const CheckedLogits checked(call, logits, k, mask, score, logit_std);
  GateParams gate = {gate_of(call, checked, k, normalize, scale, loss_group_size, balance_coef, z_coef, entropy_coef)};
  const int64_t tokens = checked.tokens, experts = checked.experts;

  // How experts are chosen.
  const int open = set_expert_groups(call, gate, experts, expert_groups, groups_kept, group_top);
  const auto selection =
      option<Selection>(call, "selection", selection_name, {"top_k", "gumbel", "gumbel_second", "sinkhorn"});
  call.check("bias", bias, {ScalarType::Float}, "[experts]", {experts});
  call.check("noise", noise, {ScalarType::Float}, "[tokens, k]", {tokens, k});
  call.check("gumbel", gumbel, {ScalarType::Float}, "[tokens, experts]", {tokens, experts});
  call.check("choices", choices, {ScalarType::Int, ScalarType::Long}, "[tokens, k]", {tokens, k});
  gate.plain_first = selection == Selection::kGumbelSecond;
  gate.shift_per_token = gate.plain_first || selection == Selection::kGumbel;
  gate.top_p = top_p;
  gate.keep_threshold = keep_threshold;
  gate.route_masked = route_masked;
  gate.loss_counts = option<LossCounts>(call, "loss_counts", loss_counts, {"top_k", "choices", "first"});
  call.require(selection == Selection::kTopK || !(bias || gate.limits_groups()), "selection '", selection_name,
               "' ranks logits, and takes neither a bias nor groups_kept");
  call.require(gumbel || !gate.shift_per_token, "selection '", selection_name, "' needs gumbel");
  check_range(call, "sinkhorn_iterations", sinkhorn_iterations, 0, 10000);
  call.require(top_p >= 0 && top_p <= 1, "top_p must be from 0 to 1, got ", top_p);
  call.require(keep_threshold >= 0, "keep_threshold must not be negative, got ", keep_threshold);
  call.require(noise || !gate.keep_threshold, "keep_threshold needs noise");

  // How slots are dropped.
  const Priority priority = priority_of(call, priority_name);
  call.check("exempt", exempt, {ScalarType::Bool}, "[tokens]", {tokens});
  call.require(reroute >= 0, "reroute must not be negative, got ", reroute);
  call.require(expert_groups || !pool_capacity, "pool_capacity needs expert_groups");
  Slots slots = {{}, int(tokens), int(k), int(experts), 1, 1};
  DropParams drop = {};
  if (capacity) {
    drop = drop_params(call, slots, *capacity, capacity_group_size, priority, prefix_slack);
    call.require(noise || priority != Priority::kRandom, "priority 'random' needs noise");
    call.require(drop.keyed() || !exempt, "exempt needs priority 'weight', 'random' or 'confidence'");
    gate.rounds = std::min<int64_t>(reroute, open - k);
    if (reroute && gate.normalize != Normalize::kNone) gate.normalize = Normalize::kAfterDrop;
    gate.raw_weights = gate.normalize == Normalize::kAfterDrop;
  }

  gate.logits = checked.read(call);
  gate.bias = call.read<float>(bias);
  gate.draws = call.read<float>(noise);
  if (gate.shift_per_token) gate.shift = call.read<float>(gumbel);
  if (choices) gate.replay = call.read_ids(*choices);

  std::vector<Tensor> results, scratch;
  results.reserve(14);
  const auto output = [&](Shape shape, ScalarType dtype) { return results.emplace_back(call.empty(shape, dtype)); };
  const auto borrow = [&](Shape shape, ScalarType dtype) { return scratch.emplace_back(call.empty(shape, dtype)); };
  gate.weights = pointer<float>(output({tokens, k}, ScalarType::Float));
  int32_t* const kept = gate.experts = pointer<int32_t>(output({tokens, k}, ScalarType::Int));
  gate.choices = pointer<int32_t>(output({tokens, k}, ScalarType::Int));
  gate.counts = pointer<int64_t>(output({experts}, ScalarType::Long));
  gate.mean_scores = pointer<float>(output({gate.num_groups, experts}, ScalarType::Float));
  gate.summary.width = Summary::kLoad + experts + gate.expert_groups;
  gate.summary.values = pointer<float>(output({gate.num_groups, gate.summary.width}, ScalarType::Float));
  for (float** loss : {&gate.losses.balance, &gate.losses.z, &gate.losses.aux}) {
    *loss = pointer<float>(output({}, ScalarType::Float));
  }

  if (capacity) gate.experts = pointer<int32_t>(borrow({tokens, k}, ScalarType::Int));
  if (capacity && drop.keyed() && priority != Priority::kRandom) {
    gate.priority_keys = pointer<float>(borrow({tokens, k}, ScalarType::Float));
    gate.normalize_keys = priority == Priority::kWeight && normalize == "before_drop";
  }
  if (gate.rounds) {
    gate.runners_up = pointer<int32_t>(borrow({tokens, gate.rounds}, ScalarType::Int));
    gate.runner_up_weights = pointer<float>(borrow({tokens, gate.rounds}, ScalarType::Float));
  }
  if (selection == Selection::kSinkhorn) {
    float* const shift = pointer<float>(borrow({experts}, ScalarType::Float));
    call.launch(SinkhornParams{gate.logits, int(sinkhorn_iterations), shift});
    gate.shift = shift;
  }
  call.launch(gate);

  if (capacity) {
    drop.slots.ids = {gate.experts};
    drop.slots.pool_size = pool_capacity ? experts / gate.expert_groups : 1;
    drop.keys = priority == Priority::kRandom ? gate.draws : gate.priority_keys;
    drop.exempt = call.read<bool>(exempt);
    drop.rounds = gate.rounds;
    drop.runners_up = gate.runners_up;
    drop.runner_up_weights = gate.runner_up_weights;
    drop.normalize = gate.raw_weights;
    drop.scale = gate.scale;
    drop.experts = kept;
    drop.weights = gate.weights;
    call.launch(drop);
  }
  // Under a pooled capacity, or with exempt tokens, an expert's slots have no bound to lay places out by.
  slots.ids = {kept};
  append_plan(call, slots, pool_capacity || exempt ? std::nullopt : capacity, capacity_group_size, results);
  return results;
}

// `normalize` is 'after_drop' wherever the forward pass rerouted and normalised.
Tensor route_backward(const Tensor& logits, const OptionalTensor& mask, const Tensor& choices, const Tensor& experts,
                      const Tensor& summary, const OptionalTensor& grad_weights, const OptionalTensor& grad_mean_scores,
                      const OptionalTensor& grad_balance, const OptionalTensor& grad_z, const OptionalTensor& grad_aux,
                      const Text& score, const Text& normalize, double scale, OptionalInt loss_group_size,
                      double logit_std, double balance_coef, double z_coef, double entropy_coef) {
  const Call call("route_backward", "logits", logits);
  call.check("choices", choices, {ScalarType::Int}, "[tokens, k]", {kAny, kAny});
  const int64_t k = choices.size(1);
  const CheckedLogits checked(call, logits, k, mask, score, logit_std);
  const int64_t tokens = checked.tokens, num_experts = checked.experts;
  call.check("choices", choices, {ScalarType::Int}, "[tokens, k]", {tokens, k});
  GateBackwardParams params = {
      gate_of(call, checked, k, normalize, scale, loss_group_size, balance_coef, z_coef, entropy_coef)};

  call.check("experts", experts, {ScalarType::Int}, "[tokens, k]", {tokens, k});
  call.check("summary", summary, {ScalarType::Float}, "[groups, columns]", {params.num_groups, kAny});
  check_range(call, "the width of summary", summary.size(1), Summary::kLoad + num_experts, kMaxWidth);
  call.check("grad_weights", grad_weights, {ScalarType::Float}, "[tokens, k]", {tokens, k});
  call.check("grad_mean_scores", grad_mean_scores, {ScalarType::Float}, "[groups, experts]",
             {params.num_groups, num_experts});
  const auto scalar = [&](const char* name, const OptionalTensor& grad) {
    call.check(name, grad, {ScalarType::Float}, "[]", {});
    return pointer<float>(grad);
  };
  params.grad_losses = {scalar("grad_balance", grad_balance), scalar("grad_z", grad_z), scalar("grad_aux", grad_aux)};
  params.logits = checked.read(call);
  params.choices = call.read<int32_t>(choices);
  params.experts = call.read<int32_t>(experts);
  params.summary = {call.read<float>(summary), int(summary.size(1))};
  params.grad_weights = call.read<float>(grad_weights);
  params.grad_mean_scores = call.read<float>(grad_mean_scores);

  Tensor grad_logits = call.empty({tokens, num_experts}, logits.scalar_type());
  params.grad_logits = any_floats(grad_logits);
  call.launch(params);
  return grad_logits;
}

}  // namespace

MOE_OPERATOR(route,
             "(Tensor logits, int k, str score, str normalize, float scale, Tensor? bias, Tensor? mask, "
             "SymInt? capacity, str priority, SymInt? capacity_group_size, SymInt? loss_group_size, Tensor? choices, "
             "Tensor? noise, float logit_std, str selection, Tensor? gumbel, int sinkhorn_iterations, "
             "int? expert_groups, int? groups_kept, int? group_top, float top_p, float keep_threshold, "
             "int prefix_slack, int reroute, bool pool_capacity, Tensor? exempt, bool route_masked, str loss_counts, "
             "float balance_coef, float z_coef, float entropy_coef) -> Tensor[]");
MOE_OPERATOR(route_backward,
             "(Tensor logits, Tensor? mask, Tensor choices, Tensor experts, Tensor summary, Tensor? grad_weights, "
             "Tensor? grad_mean_scores, Tensor? grad_balance, Tensor? grad_z, Tensor? grad_aux, str score, "
             "str normalize, float scale, SymInt? loss_group_size, float logit_std, float balance_coef, "
             "float z_coef, float entropy_coef) -> Tensor");

}  // namespace moe
