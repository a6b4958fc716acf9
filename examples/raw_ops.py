"""An MoE layer from `torch.ops.moe_kernels` alone, step by step and then fused, with its gradients.

python examples/raw_ops.py
"""

import torch
import torch.nn.functional as F

import moe_kernels  # noqa: F401  (loads the operators)

TOKENS, WIDTH, EXPERT_WIDTH, EXPERTS, K = 48, 64, 32, 8, 2


def main() -> None:
    ops, device = torch.ops.moe_kernels, "cuda" if torch.cuda.is_available() else "cpu"
    shapes = [(TOKENS, WIDTH), (EXPERTS, WIDTH), (EXPERTS, 2 * EXPERT_WIDTH, WIDTH), (EXPERTS, WIDTH, EXPERT_WIDTH)]
    x, w_router, w_up, w_down = inputs = [
        (0.2 * torch.randn(shape, device=device)).requires_grad_() for shape in shapes
    ]

    # The tensors of a Routing, from `weights` on, and then those of its Plan.
    weights, _, _, counts, *_, aux_loss, offsets, row_of_slot, slot_of_row = ops.route(
        x @ w_router.T, K, balance_coef=0.01
    )
    print("tokens of each expert:", counts.tolist())

    rows = ops.permute(x, row_of_slot, slot_of_row)
    gate, up = ops.grouped_gemm(rows, w_up, offsets).chunk(2, dim=-1)
    rows = ops.grouped_gemm(F.silu(gate) * up, w_down, offsets)
    stepwise = ops.unpermute(rows, row_of_slot, slot_of_row, weights)

    fused = ops.fused_experts(x, weights, w_up, w_down, offsets, row_of_slot, slot_of_row)

    gradients = [torch.autograd.grad(y.square().sum() + aux_loss, inputs, retain_graph=True) for y in (stepwise, fused)]
    torch.testing.assert_close((fused, gradients[1]), (stepwise, gradients[0]), rtol=1e-4, atol=1e-5)
    print("the fused operator agrees, in its output and in all gradients")


if __name__ == "__main__":
    main()
