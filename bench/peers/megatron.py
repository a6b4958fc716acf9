"""Megatron-Core's unfused routing, and its port of vLLM's Triton kernel with the default tiles."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..contest import Call, OtherForm
from ..workload import Workload


def route(work: Workload, losses: bool, capacity_factor: float | None) -> Call:
    from megatron.core.transformer.moe import moe_utils

    logits, k = work.logits, work.model.k
    no_columns = logits.new_empty(work.tokens, 0)  # `permute` then only sorts

    def call() -> tuple[Tensor, ...]:
        weights, chosen = moe_utils.topk_routing_with_score_function(logits, k, use_pre_softmax=k == 1)
        extras = []
        if losses:
            counts, scores = chosen.sum(0), logits.softmax(1)
            balance = moe_utils.switch_load_balancing_loss_func(scores, counts, work.tokens, k, len(counts), 1.0)
            extras = [balance, moe_utils.z_loss_func(logits, 1.0)]
        if capacity_factor is not None:
            weights, chosen = moe_utils.apply_router_token_dropping(weights, chosen, k, capacity_factor)
        moe_utils.permute(no_columns, chosen, num_out_tokens=work.slots)
        return weights, *extras

    return OtherForm(call, lambda weights, *extras: (weights.gather(1, work.ids), *extras))


def permute(work: Workload) -> Call:
    from megatron.core.transformer.moe import moe_utils

    chosen = torch.zeros_like(work.logits, dtype=torch.bool).scatter_(1, work.ids, True)
    return lambda: moe_utils.permute(work.x, chosen, num_out_tokens=work.slots)[0]


def experts(work: Workload) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    from megatron.core.inference.moe.vllm_fused_moe import ActivationType, vllm_fused_moe

    w_up, w_down = work.parameters.values()
    valid = torch.tensor(work.tokens, dtype=torch.int32, device=work.device)

    def call(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        layer = (w_up, w_down, ActivationType.SWIGLU, len(w_up), 0)
        return vllm_fused_moe(x, weights, *layer, valid, ids, out=torch.empty_like(x), num_tokens_hint=len(x))

    return call
