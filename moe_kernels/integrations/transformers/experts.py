"""The forward pass of transformers' experts modules, on their own parameters, which are read on each call."""

from typing import Any

import torch
from torch import Tensor

from moe_kernels.fp8 import BLOCK
from moe_kernels.integrations.transformers.activations import fused_activation
from moe_kernels.ops.experts import fused_experts
from moe_kernels.ops.grouped_gemm import grouped_gemm
from moe_kernels.ops.permute import permute, unpermute
from moe_kernels.ops.plan import make_plan

NAME = "moe_kernels"


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Takes tokens [T, d], and ids and weights [T, k]. Ids of no local expert, such as the sentinel E, are skipped."""
    return _run(module, hidden_states, top_k_index, top_k_weights, None, None)


def fp8_experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The same for `FP8Experts`, in inference. Activations are not quantised."""
    if module.down_proj.dtype != torch.float8_e4m3fn or tuple(module.block_size or ()) != (BLOCK, BLOCK):
        raise ValueError(
            f"experts_implementation='{NAME}': quantised experts must be float8_e4m3fn with weight_block_size "
            f"({BLOCK}, {BLOCK}), got {module.down_proj.dtype} with {module.block_size}"
        )
    up_scale = module.gate_up_proj_scale_inv if module.has_gate else module.up_proj_scale_inv
    return _run(module, hidden_states, top_k_index, top_k_weights, up_scale.float(), module.down_proj_scale_inv.float())


def _run(
    module: Any, tokens: Tensor, experts: Tensor, weights: Tensor, up_scale: Tensor | None, down_scale: Tensor | None
) -> Tensor:
    w_up, w_down = module.gate_up_proj if module.has_gate else module.up_proj, module.down_proj
    if module.is_transposed:
        w_up, w_down = w_up.mT, w_down.mT
    b_up = b_down = None
    if module.has_bias:
        b_up, b_down = module.gate_up_proj_bias if module.has_gate else module.up_proj_bias, module.down_proj_bias
    x = tokens if tokens.dtype == w_up.dtype or up_scale is not None else tokens.to(w_up.dtype)

    has_norm = getattr(module, "has_post_expert_norm", False)  # older versions have no such flag
    plan = getattr(experts, "moe_kernels_plan", None)  # left by one of our routers
    fused = None if has_norm else fused_activation(module)
    if fused is not None:
        y = fused_experts(
            x,
            experts,
            weights,
            w_up,
            w_down,
            activation=fused[0],
            limit=fused[1],
            b_up=b_up,
            b_down=b_down,
            plan=plan,
            w_up_scale=up_scale,
            w_down_scale=down_scale,
        )
    else:
        plan = plan or make_plan(experts, w_up.shape[0])
        pre = grouped_gemm(permute(x, plan), w_up, plan.offsets, b_up, w_scale=up_scale)
        activated = module._apply_gate(pre) if module.has_gate else module.act_fn(pre)
        rows = grouped_gemm(activated, w_down, plan.offsets, b_down, w_scale=down_scale)
        if has_norm:  # unused rows get any valid id: nothing reads them
            expert_of_row = experts.flatten()[plan.slot_of_row].clamp(0, plan.num_experts - 1)
            rows = module._apply_post_expert_norm(rows, expert_of_row)
        y = unpermute(rows, plan, weights)
    return y if y.dtype == tokens.dtype else y.to(tokens.dtype)
