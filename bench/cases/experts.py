"""The experts from ids to output, and the whole layer."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import moe_kernels as mk

from ..contest import Benchmark, Builder, Call, Contest, ready
from ..peers import huggingface, liger, megatron, plain, sonic
from ..workload import Model, Workload

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]  # (x, ids, weights)


def _peers(work: Workload) -> dict[str, Callable[[], Experts]]:
    matrices = work.matrices()

    def in_torch(loop: bool) -> Experts:
        return lambda x, ids, weights: plain.experts(x, ids, weights, matrices, work.model.activation, loop)

    def compiled() -> Experts:
        torch.compiler.reset()
        return torch.compile(in_torch(False), dynamic=False)

    peers: dict[str, Callable[[], Experts]] = {
        "torch loop": partial(in_torch, True),
        "torch grouped_mm": partial(in_torch, False),
        "torch grouped_mm, compiled": compiled,
        "transformers eager": partial(huggingface.experts, work, "eager"),
        "transformers grouped_mm": partial(huggingface.experts, work, "grouped_mm"),
    }
    if _suits_gpu_peers(work):
        peers["Liger"] = partial(liger.experts, work)
        if not work.training:
            peers["vLLM's kernel, from Megatron-Core"] = partial(megatron.experts, work)
    return peers


def _suits_gpu_peers(work: Workload) -> bool:
    return work.device == "cuda" and work.model.activation == "swiglu" and work.dtype == torch.bfloat16


def _module(work: Workload) -> mk.Experts:
    model = work.model
    module = mk.Experts(model.num_experts, model.d, model.n, activation=model.activation, device="meta")
    for name, parameter in work.parameters.items():
        setattr(module, name, parameter)
    return module


def _contest(work: Workload, ours: dict[str, Builder], peers: dict[str, Builder], leaves: list[Tensor]) -> Contest:
    one_expert = sum(parameter[0].numel() for parameter in work.parameters.values())
    passes = 3 if work.training else 1
    stacks = work.active_experts * (2 if work.training else 1) + work.training * work.model.num_experts
    moved_bytes = stacks * one_expert * work.dtype.itemsize + (5 if work.training else 2) * work.x.nbytes
    leaves = [work.x, *leaves, *work.parameters.values()]
    return Contest(ours, peers, leaves, passes * 2 * work.slots * one_expert, moved_bytes)


def experts(work: Workload) -> Contest:
    inputs, activation = (work.x, work.ids, work.weights), work.model.activation

    matrices = work.matrices()

    def wrapper(**options: Any) -> Tensor:
        return mk.fused_experts(work.x, work.ids, work.weights, **matrices, activation=activation, **options)

    def operators() -> Tensor:
        w_up, w_down, *biases = matrices.values()
        plan = torch.ops.moe_kernels.make_plan(work.ids, len(w_up))
        return torch.ops.moe_kernels.fused_experts(
            work.x, work.weights, w_up, w_down, *plan, *biases, activation=activation
        )

    def on_inputs(build: Callable[[], Experts]) -> Call:
        return partial(build(), *inputs)

    ours: dict[str, Builder] = {
        "fused_experts": ready(wrapper),
        "torch.ops": ready(operators),
        "transformers hook": partial(on_inputs, partial(huggingface.experts, work, "moe_kernels")),
    }
    if not work.model.transposed:
        ours["Experts"] = partial(on_inputs, partial(_module, work))
    peers: dict[str, Builder] = {name: partial(on_inputs, build) for name, build in _peers(work).items()}
    return replace(_contest(work, ours, peers, [work.weights]), tiled=lambda tile: partial(wrapper, tile=tile))


def experts_batch_invariant(work: Workload) -> Contest:
    contest = experts(work)
    options: dict[str, Any] = {"activation": work.model.activation, "batch_invariant": True}
    ours = ready(mk.fused_experts, work.x, work.ids, work.weights, **work.matrices(), **options)
    yardsticks = {"mk by default": contest.ours["fused_experts"]}
    return replace(contest, ours={"fused_experts": ours}, yardsticks=yardsticks, tiled=None)


def experts_fp8(work: Workload) -> Contest:
    """The peers run the same weights, dequantised."""
    inputs = (work.x, work.ids, work.weights)
    quantized: dict[str, Any] = work.matrices()
    dequantized = dict(quantized)
    for name in ("w_up", "w_down"):
        quantized[name], quantized[f"{name}_scale"] = pair = mk.quantize_fp8(quantized[name])
        dequantized[name] = torch.stack([mk.dequantize_fp8(*one, work.dtype) for one in zip(*pair, strict=True)])
    activation = work.model.activation
    contest = _contest(
        work,
        {"fused_experts": ready(mk.fused_experts, *inputs, **quantized, activation=activation)},
        {
            f"torch {name}": ready(plain.experts, *inputs, dequantized, activation, name == "loop")
            for name in ("loop", "grouped_mm")
        },
        [],
    )
    yardsticks = {f"mk in {work.dtype_name}": ready(mk.fused_experts, *inputs, **dequantized, activation=activation)}
    return replace(contest, moved_bytes=contest.moved_bytes / work.dtype.itemsize, yardsticks=yardsticks)


def layer(work: Workload) -> Contest:
    """Mixtral's routing. The peers leave out the balance loss, which we compute."""
    model = work.model
    router = mk.routers.MixtralRouter(
        model.d, model.num_experts, k=model.k, normalize="before_drop" if model.k > 1 else "none"
    )
    router.weight = work.router_weight
    module = mk.MoE(router, _module(work)).train(work.training)

    def transposed_layer() -> Tensor:  # Experts holds the default layout only
        routing = router(work.x)
        options: dict[str, Any] = {**work.matrices(), "activation": model.activation, "plan": routing.plan}
        return mk.fused_experts(work.x, routing.experts, routing.weights, **options)

    def routed(build: Callable[[], Experts]) -> Call:
        run_experts = build()

        def call() -> Tensor:
            _, weights, ids = plain.gate(F.linear(work.x.float(), work.router_weight.float()), model.k)
            return run_experts(work.x, ids, weights)

        return call

    peers: dict[str, Builder] = {name: partial(routed, build) for name, build in _peers(work).items()}
    if _suits_gpu_peers(work):
        peers["SonicMoE"] = partial(sonic.layer, work)
    ours = ready(transposed_layer) if model.transposed else ready(lambda: module(work.x)[0])
    return _contest(work, {"MoE": ours}, peers, [work.router_weight])


def overhead(work: Workload) -> Contest:
    """A layer so small that Python and dispatch are all that it costs."""
    contest = layer(replace(work, model=Model("tiny", 16, 16, 8, 2)))
    yardsticks = {"one addition": ready(torch.add, work.weights.detach(), work.weights.detach())}
    return replace(contest, flops=0, moved_bytes=0, yardsticks=yardsticks, host_only=True)


BENCHMARKS = [
    Benchmark("experts", experts, (1, 16, 256), (1, 4, 64, 8192)),
    Benchmark("experts_batch_invariant", experts_batch_invariant, (16,), (64, 8192), trains=False),
    Benchmark("experts_fp8", experts_fp8, (1,), (1, 64), trains=False),
    Benchmark("layer", layer, (1, 64), (1, 8192)),
    Benchmark("overhead", overhead, (1,), (1,), trains=False),
]
