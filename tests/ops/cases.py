"""Inputs that the GEMM tests share."""

import pytest
import torch

import moe_kernels as mk
from moe_kernels.build import usable_tiles
from moe_kernels.reference.experts import GATED, UNGATED

ACTIVATIONS = [*GATED, *UNGATED]
TILES = mk.build_info()["tiles"]
RAGGED = [0, 130, 0, 0, 1, 64, 257, 0]  # empty experts, and every kind of last tile


def skip_unless_card_runs(tile):
    if tile not in usable_tiles("cuda"):
        pytest.skip("needs a Hopper card")


def offsets_of(sizes):
    return torch.tensor([0, *sizes]).cumsum(0).int()


def transposed(stack):
    return stack.mT.contiguous().mT


def gemm_inputs(sizes, outputs, inputs, dtype, *, spare_rows=0, bias=False, transpose=False):
    w = (torch.randn(len(sizes), outputs, inputs) / inputs**0.5).to(dtype)
    case = {
        "rows": torch.randn(sum(sizes) + spare_rows, inputs).to(dtype),
        "w": transposed(w) if transpose else w,
        "offsets": offsets_of(sizes),
    }
    return case | ({"bias": torch.randn(len(sizes), outputs).to(dtype)} if bias else {})


def skewed_ids(tokens, num_experts, k):
    """Ids with a busy expert, an idle one, repeats within a token, and some to skip."""
    odds = torch.tensor([0.3, 4.0, 0.0, *[1.0] * (num_experts - 2), 0.3])  # of ids -1 to num_experts
    return torch.multinomial(odds.expand(tokens, -1), k, replacement=True) - 1


def experts_inputs(tokens, d, n, num_experts, k, dtype, *, activation="swiglu", bias=False, transpose=False):
    pre_width = 2 * n if activation in GATED else n
    w_up = (torch.randn(num_experts, pre_width, d) / d**0.5).to(dtype)
    w_down = (torch.randn(num_experts, d, n) / n**0.5).to(dtype)
    case = {
        "x": torch.randn(tokens, d).to(dtype),
        "experts": skewed_ids(tokens, num_experts, k),
        "weights": torch.rand(tokens, k),
        "w_up": transposed(w_up) if transpose else w_up,
        "w_down": transposed(w_down) if transpose else w_down,
    }
    if bias:
        case |= {"b_up": torch.randn(num_experts, pre_width).to(dtype), "b_down": torch.randn(num_experts, d).to(dtype)}
    return case


def on(device, case):
    return {name: value.to(device) for name, value in case.items()}
