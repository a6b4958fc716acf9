"""Runs experts on CuPy arrays. DLPack shares their memory with torch, and orders the two libraries' streams.

python examples/cupy_arrays.py
"""

import cupy
import numpy as np
import torch

import moe_kernels as mk

TOKENS, WIDTH, EXPERT_WIDTH, EXPERTS, K = 48, 64, 32, 8, 2


def moe(x: cupy.ndarray, logits: cupy.ndarray, w_up: cupy.ndarray, w_down: cupy.ndarray) -> cupy.ndarray:
    """Nothing is copied, on the way in or out."""
    routing = mk.route(torch.from_dlpack(logits), K)
    tokens, up, down = map(torch.from_dlpack, (x, w_up, w_down))
    return cupy.from_dlpack(mk.fused_experts(tokens, routing.experts, routing.weights, up, down, plan=routing.plan))


def main() -> None:
    shapes = [(TOKENS, WIDTH), (TOKENS, EXPERTS), (EXPERTS, 2 * EXPERT_WIDTH, WIDTH), (EXPERTS, WIDTH, EXPERT_WIDTH)]
    random = np.random.default_rng(0)
    y = moe(*(cupy.asarray(random.normal(0, 0.2, shape).astype(np.float16)) for shape in shapes))
    print(type(y), y.shape, y.dtype, "mean magnitude", np.abs(y.get()).mean())


if __name__ == "__main__":
    main()
