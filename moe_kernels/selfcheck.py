"""Runs each operator on small, ragged inputs, and compares its results and gradients with the float64 reference."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from moe_kernels.build import usable_tiles
from moe_kernels.fp8 import quantize_fp8
from moe_kernels.reference import experts, permute, plan, project, route

TOKENS, WIDTH, EXPERT_WIDTH, EXPERTS, K, CAPACITY = 150, 144, 80, 6, 2, 40
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Check:
    """The operator with the name of `reference`, on CPU `arguments`."""

    reference: Callable[..., Any]
    arguments: tuple
    options: dict[str, Any] = field(default_factory=dict)
    dtype: torch.dtype = torch.float32
    trains: bool = True

    @property
    def name(self) -> str:
        shown = [f"{name}={value}" for name, value in self.options.items() if not isinstance(value, Tensor)]
        fp8 = ["fp8 weights"] if "w_up_scale" in self.options else []
        return ", ".join([self.reference.__name__, str(self.dtype).removeprefix("torch."), *fp8, *shown])

    @property
    def tolerance(self) -> float:
        return max(4 * torch.finfo(self.dtype).eps, 1e-5)

    def error(self, device: str) -> float:
        """The largest relative error of any result or gradient. Infinite if an integer is wrong."""
        actual = self._results(getattr(torch.ops.moe_kernels, self.reference.__name__), device, widen=False)
        worst = torch.zeros((), dtype=torch.float64)
        for got, exact in zip(actual, self._results(self.reference, "cpu", widen=True), strict=True):
            if not exact.is_floating_point() and not torch.equal(got, exact):
                return float("inf")
            worst = worst.maximum((got.double() - exact).norm() / exact.double().norm().clamp(min=1e-30))
        return worst.item()

    def _results(self, function: Callable[..., Any], device: str, widen: bool) -> list[Tensor]:
        def place(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if value.dtype not in DTYPES:
                return value.to(device)
            return value.detach().to(device, torch.float64 if widen else value.dtype).requires_grad_(self.trains)

        arguments = [place(value) for value in self.arguments]
        options = {
            name: value.to(device) if isinstance(value, Tensor) else value for name, value in self.options.items()
        }
        outputs = function(*arguments, **options)
        outputs = [outputs] if isinstance(outputs, Tensor) else list(outputs)
        if self.trains:
            roots = [output for output in outputs if output.requires_grad]
            probes = [torch.randn(root.shape, generator=torch.Generator().manual_seed(1)).to(root) for root in roots]
            leaves = [value for value in arguments if isinstance(value, Tensor) and value.requires_grad]
            outputs += torch.autograd.grad(roots, leaves, probes)
        return [output.detach().cpu() for output in outputs]


def checks(device: str) -> Iterator[Check]:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int, scale: float = 1) -> Tensor:
        return torch.randn(shape, generator=generator) * scale

    logits = random(TOKENS, EXPERTS) + torch.tensor([2, 0, -50, 0, 1, 0])  # a busy expert, and an idle one
    weights, ids = logits.softmax(1).topk(K)
    bias = random(EXPERTS, scale=0.1)
    yield Check(plan.make_plan, (ids, EXPERTS), trains=False)
    yield Check(route.margin_histogram, (logits, bias, ids.int(), None, 16), trains=False)
    settings: dict[str, Any]
    for settings in (
        {},
        {"loss_group_size": 1},
        {"score": "sigmoid", "bias": bias, "expert_groups": 3, "groups_kept": 2},
        {"selection": "sinkhorn"},
        {"capacity": CAPACITY, "priority": "choice"},
        {"capacity": CAPACITY, "priority": "weight", "normalize": "after_drop"},
        {"capacity": CAPACITY, "reroute": 2},
    ):
        yield Check(route.route, (logits.clamp(min=-4), K), settings)

    offsets, *rows = plan.make_plan(ids, EXPERTS)
    places = plan.make_plan(ids, EXPERTS, CAPACITY)[3:]
    for dtype in DTYPES:
        x, sorted_rows = random(TOKENS, WIDTH).to(dtype), random(TOKENS * K, WIDTH).to(dtype)
        w_up = random(EXPERTS, 2 * EXPERT_WIDTH, WIDTH, scale=WIDTH**-0.5).to(dtype)
        w_down = random(EXPERTS, WIDTH, EXPERT_WIDTH, scale=EXPERT_WIDTH**-0.5).to(dtype)
        b_up, b_down = random(*w_up.shape[:2]).to(dtype), random(*w_down.shape[:2]).to(dtype)
        layer = (x, weights, w_up, w_down, offsets, *rows, b_up, b_down)
        yield Check(project.project, (x, w_up[0, :EXPERTS]), dtype=dtype)
        yield Check(permute.permute, (x, *rows), dtype=dtype)
        yield Check(permute.unpermute, (sorted_rows, *rows, weights), dtype=dtype)
        yield Check(permute.capacity_scatter, (x, *places), dtype=dtype)
        yield Check(
            permute.capacity_gather, (random(EXPERTS, CAPACITY, WIDTH).to(dtype), *places, weights), dtype=dtype
        )
        yield Check(experts.grouped_gemm, (sorted_rows, w_up, offsets, b_up), dtype=dtype)
        yield Check(experts.fused_experts, layer, dtype=dtype)

        (up, up_scale), (down, down_scale) = quantize_fp8(w_up), quantize_fp8(w_down)
        decode = (x[:2], weights[:2], up, down, *plan.make_plan(ids[:2], EXPERTS))
        yield Check(experts.fused_experts, decode, {"w_up_scale": up_scale, "w_down_scale": down_scale}, dtype, False)
        if dtype == torch.bfloat16 and device != "cpu":
            for tile in usable_tiles(device):
                yield Check(experts.fused_experts, layer, {"tile": tile}, dtype)
