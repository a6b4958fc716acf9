"""The experts' whole MLP, from tokens to tokens."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moe_kernels.ops.grouped_gemm import is_transposed
from moe_kernels.ops.library import fake, kernel, needs_grad, operator
from moe_kernels.ops.plan import Plan, make_plan
from moe_kernels.ops.precision import allows_tf32, autocast
from moe_kernels.reference import experts as reference

_forward = kernel("fused_experts")
_backward = kernel("fused_experts_backward")


def fused_experts(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    *,
    activation: str = "swiglu",
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    plan: Plan | None = None,
    batch_invariant: bool = False,
    limit: float | None = None,
    w_up_scale: Tensor | None = None,
    w_down_scale: Tensor | None = None,
    tile: str | None = None,
) -> Tensor:
    """`y[t] = sum over j of weights[t, j] * mlp[experts[t, j]](x[t])`, saving only `x` and the pre-activation.

    Args:
        x: [T, d].
        experts: int32 or int64 [T, k]. Ids outside [0, E) are skipped, and their weights get a zero gradient.
        weights: [T, k], in fp32, bf16 or fp16 whatever the dtype of `x`.
        w_up: [E, 2n, d], gate half first, or [E, n, d] if the activation has no gate.
        w_down: [E, d, n]. Neither matrix is copied if it is a transposed view.
        activation: "swiglu", "geglu", "geglu_tanh", "relu", "relu2", "gelu", "gelu_tanh", or gpt-oss's clamped and
            interleaved "swiglu_oai".
        b_up: [E, 2n] or [E, n].
        b_down: [E, d], added before the weighting.
        plan: the plan of `experts`, if it has been made.
        batch_invariant: gives a token's output the same bits alone or in any batch.
        limit: clamps the gate from above, and up from both sides. "swiglu_oai" defaults to 7, the others to none.
        w_up_scale: the block scales of a float8 `w_up`, as `quantize_fp8` returns them. For inference only.
        w_down_scale: the same for `w_down`.
        tile: forces one of `build_info()["tiles"]` on CUDA, for tests and sweeps.

    Returns:
        [T, d].
    """
    if plan is None:
        if w_up.dim() != 3:
            raise ValueError(f"fused_experts: w_up must have shape [experts, 2n or n, d], got {list(w_up.shape)}")
        plan = make_plan(experts, w_up.shape[0])
    elif plan.row_of_slot.shape != experts.shape:
        raise ValueError(
            f"fused_experts: plan must be made for experts of shape {list(experts.shape)}, "
            f"got one for {list(plan.row_of_slot.shape)}"
        )
    return _fused_experts_op(
        x,
        weights,
        w_up,
        w_down,
        plan.offsets,
        plan.row_of_slot,
        plan.slot_of_row,
        b_up,
        b_down,
        w_up_scale,
        w_down_scale,
        activation,
        limit,
        batch_invariant,
        tile,
    )


@operator("fused_experts", reference.fused_experts)
def _fused_experts_op(
    x: Tensor,
    weights: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    offsets: Tensor,
    row_of_slot: Tensor,
    slot_of_row: Tensor,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    w_up_scale: Tensor | None = None,
    w_down_scale: Tensor | None = None,
    activation: str = "swiglu",
    limit: float | None = None,
    batch_invariant: bool = False,
    tile: str | None = None,
) -> Tensor:
    x, *parameters = autocast("fused_experts", x, w_up, w_down, b_up, b_down, plan=(row_of_slot, slot_of_row))
    tensors = (x, weights, *parameters, offsets, row_of_slot, slot_of_row)
    options = (activation, limit, tile, allows_tf32(x))
    if not needs_grad(x, weights, *parameters):
        return _forward(*tensors, *options, batch_invariant, w_up_scale, w_down_scale, False)[0]
    if w_up_scale is not None or w_down_scale is not None:
        raise ValueError(
            "fused_experts: w_up_scale and w_down_scale are for inference and give no gradient; "
            "call under torch.no_grad()"
        )
    return _FusedExperts.apply(options, batch_invariant, *tensors)


class _FusedExperts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: tuple, batch_invariant: bool, *tensors: Tensor | None) -> Tensor:
        y, pre = _forward(*tensors, *options, batch_invariant, None, None, True)
        ctx.save_for_backward(*tensors, pre)
        ctx.options = options
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, pre = ctx.saved_tensors
        wanted = ctx.needs_input_grad[2:8]
        gradients = _backward(*tensors, *ctx.options, pre, grad_y, [int(want) for want in wanted])
        kept = [gradient if want else None for gradient, want in zip(gradients, wanted, strict=True)]
        return None, None, *kept, None, None, None


@fake("fused_experts")
def _(x: Tensor, weights: Tensor, w_up: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    slot_of_row, keep_pre = others[5], others[-1]
    return x.new_empty(x.shape), x.new_empty((slot_of_row.shape[0], w_up.shape[1]) if keep_pre else (0,))


@fake("fused_experts_backward")
def _(x: Tensor, weights: Tensor, w_up: Tensor, w_down: Tensor, *others: Any) -> tuple[Tensor, ...]:
    gradients = (
        x.new_empty(x.shape),
        weights.new_empty(weights.shape),
        *(w.new_empty(w.mT.shape).mT if is_transposed(w) else w.new_empty(w.shape) for w in (w_up, w_down)),
        *(w.new_empty(w.shape[:2]) for w in (w_up, w_down)),
    )
    return tuple(g if want else g.new_empty(0) for g, want in zip(gradients, others[-1], strict=True))
