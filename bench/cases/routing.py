"""From logits, or from tokens, to a plan."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import moe_kernels as mk
from moe_kernels.reference import route as reference

from ..contest import Benchmark, Contest, plain_and_compiled, ready
from ..peers import megatron, plain
from ..workload import Workload

CAPACITY_FACTOR = 1.25


def capacity_of(work: Workload) -> int:
    return math.ceil(CAPACITY_FACTOR * work.slots / work.model.num_experts)


def make_plan(work: Workload) -> Contest:
    arguments = (work.ids, work.model.num_experts)
    return Contest(
        ours={
            "make_plan": ready(lambda: mk.make_plan(*arguments).slot_of_row),
            "torch.ops": ready(lambda: torch.ops.moe_kernels.make_plan(*arguments)[2]),
        },
        peers=plain_and_compiled("torch", plain.plan, *arguments),
        moved_bytes=work.slots * (8 + 4 + 4),
    )


def route(work: Workload, *, losses: bool, dropping: bool) -> Contest:
    """We always compute the losses; `losses` says whether the peers must, and whether they get a gradient."""
    logits, k, capacity = work.logits, work.model.k, capacity_of(work) if dropping else None
    settings: dict[str, Any] = {"capacity": capacity, "priority": "weight"} if dropping else {}

    def wrapper() -> tuple[Tensor, ...]:
        routing = mk.route(logits, k, **settings)
        return (routing.weights, routing.balance_loss, routing.z_loss) if losses else (routing.weights,)

    def operator() -> list[Tensor]:
        outputs = torch.ops.moe_kernels.route(logits, k, **settings)
        return [outputs[0], *outputs[6:8]] if losses else outputs[:1]

    def torch_route(logits: Tensor) -> tuple[Tensor, ...]:
        return plain.route(logits, k, losses, capacity)

    def without_order(build: Callable[[], Any]) -> Any:
        call = build()
        return lambda: call()[:-1]

    peers = {
        name: partial(without_order, build) for name, build in plain_and_compiled("torch", torch_route, logits).items()
    }
    return Contest(
        ours={"route": ready(wrapper), "torch.ops": ready(operator)},
        peers={**peers, "Megatron-Core": partial(megatron.route, work, losses, CAPACITY_FACTOR if dropping else None)},
        leaves=[logits],
        moved_bytes=logits.nbytes * (3 if work.training else 1) + work.slots * 4 * (5 if work.training else 4),
    )


def reference_route(logits: Tensor, **settings: Any) -> mk.Routing:
    outputs = reference.route(logits, **settings)
    fields: list[Any] = [logits, *outputs[:9], mk.Plan(*outputs[9:])]
    return mk.Routing(*fields)


def router(work: Workload, *, policy: type[mk.routers.Router]) -> Contest:
    """A policy with its own defaults, beside the same module on the PyTorch reference of `route`."""
    module = policy(work.model.d, work.model.num_experts).to(work.device).train(work.training)
    module.weight = work.router_weight

    def call() -> tuple[Tensor, Tensor]:
        routing = module(work.x)
        return routing.weights, routing.aux_loss

    def on_reference() -> tuple[Tensor, Tensor]:
        with mock.patch.object(mk.routers.base, "route", reference_route):
            return call()

    passes = 3 if work.training else 1
    return Contest(
        ours={"module": ready(call)},
        peers={"torch": ready(on_reference)},
        leaves=[work.x, work.router_weight],
        flops=passes * 2 * work.x.numel() * work.model.num_experts,
        moved_bytes=passes * work.x.nbytes,
    )


POLICIES = [getattr(mk.routers, name) for name in mk.routers.__all__ if name != "Router"]
BENCHMARKS = [
    Benchmark("make_plan", make_plan, trains=False),
    Benchmark("route", partial(route, losses=False, dropping=False), (1, 4096), (1, 16384)),
    Benchmark("route_losses", partial(route, losses=True, dropping=False)),
    Benchmark("route_capacity", partial(route, losses=True, dropping=True)),
    *(Benchmark(policy.__name__, partial(router, policy=policy), (128,), (4096,)) for policy in POLICIES),
]
