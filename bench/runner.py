"""Checks and times the contenders of one benchmark on one workload."""

import math
import re
import statistics
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moe_kernels.build import usable_tiles

from .contest import Benchmark, Builder, Call, Contest, OtherForm
from .machine import Machine
from .timing import Step
from .workload import Workload

# Of the relative error against plain PyTorch. This finds wrong results; the tests hold the kernels to a tighter rule.
TOLERANCES = {"fp32": 2e-3, "fp16": 1e-2, "bf16": 4e-2}
HOST_CALLS = 50  # in each sample of the host's overhead


@dataclass(frozen=True)
class Method:
    peers: str  # a regular expression
    seconds: float  # for each contender
    cold: bool
    tiles: bool
    energy: bool


@dataclass
class Entry:
    name: str
    side: str  # "ours", "peer" or "yardstick"
    failure: str | None = None
    seconds: float = math.nan  # the median
    spread: float = math.nan  # the interquartile range over the median
    samples: int = 0
    graph: bool = False
    peak_bytes: int | None = None
    share_of_ceiling: float = math.nan
    joules: float = math.nan

    @property
    def is_our_fault(self) -> bool:
        """The transformers hook without transformers is not."""
        return self.side == "ours" and self.failure is not None and not self.failure.startswith("ModuleNotFound")


@dataclass
class Result:
    benchmark: str
    workload: Workload
    entries: list[Entry] = field(default_factory=list)
    card: dict[str, int] | None = None  # its state after the timing

    @property
    def fastest_peer(self) -> Entry | None:
        timed = [entry for entry in self.entries if entry.side == "peer" and math.isfinite(entry.seconds)]
        return min(timed, key=lambda entry: entry.seconds, default=None)

    @property
    def speedup(self) -> float:
        return self.fastest_peer.seconds / self.entries[0].seconds if self.fastest_peer else math.nan


def run(benchmark: Benchmark, workload: Workload, machine: Machine, method: Method) -> Result:
    torch.manual_seed(0)
    contest, timer = benchmark.contest(workload), machine.timer
    result = Result(benchmark.name, workload)
    steps: dict[str, Step] = {}
    with torch.set_grad_enabled(workload.training):
        probes: dict[tuple, Tensor] = {}
        expected = _observe(next(iter(contest.peers.values()))(), contest, probes)[1]
        for entry, builder in _contenders(contest, method, timer.cuda):
            result.entries.append(entry)
            try:
                step, outputs = _observe(builder(), contest, probes)
                if entry.side != "yardstick":
                    _compare(outputs, expected, TOLERANCES[workload.dtype_name])
                del outputs
                entry.peak_bytes = timer.peak_bytes(step)  # which is also a second warm-up
                replay = None if contest.host_only else timer.as_graph(step)
                steps[entry.name], entry.graph = replay or step, replay is not None
            except Exception as error:
                entry.failure = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        del expected

        if contest.host_only:
            samples, floor = timer.in_turns(steps, method.seconds, cold=False, calls=HOST_CALLS), 0.0
        else:
            # The ceiling takes turns too, since it moves with the clocks and with a shared machine's neighbours.
            probe, runs = machine.ceiling(contest.flops, contest.moved_bytes, workload.dtype)
            samples = timer.in_turns(steps | {"ceiling": probe}, method.seconds, cold=method.cold)
            floor = runs * statistics.median(samples["ceiling"])
        result.card = machine.card.state() if machine.card else None
        for entry in result.entries:
            if entry.name in steps:
                _summarise(entry, samples[entry.name], floor)
                if method.energy and machine.card:
                    entry.joules = machine.card.joules(steps[entry.name])
    return result


def _contenders(contest: Contest, method: Method, cuda: bool) -> list[tuple[Entry, Builder]]:
    ours = dict(contest.ours)
    if method.tiles and cuda and contest.tiled:
        ours |= {tile: partial(contest.tiled, tile) for tile in usable_tiles("cuda")}
    peers = {name: builder for name, builder in contest.peers.items() if re.search(method.peers, name)}
    sides = {"ours": ours, "peer": peers, "yardstick": contest.yardsticks}
    return [(Entry(name, side), builder) for side, builders in sides.items() for name, builder in builders.items()]


def _observe(call: Call, contest: Contest, probes: dict[tuple, Tensor]) -> tuple[Step, list[Tensor]]:
    """The step to time, and the tensors to check from one run of it."""

    def step() -> tuple[tuple[Tensor, ...], tuple[Any, ...]]:
        outputs = call()
        outputs = (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)
        roots = [output for output in outputs if output.requires_grad]
        if not roots:
            return outputs, ()
        for root in roots:
            if (root.shape, root.dtype) not in probes:
                noise = torch.randn(root.shape, generator=torch.Generator(root.device), device=root.device)
                probes[root.shape, root.dtype] = noise.to(root.dtype)
        seeds = [probes[root.shape, root.dtype] for root in roots]
        return outputs, torch.autograd.grad(roots, contest.leaves, seeds)

    torch.manual_seed(1)  # some routers draw noise
    outputs, gradients = step()
    timed: Step = step if gradients else call  # with cold caches, each line of Python around a call shows in its time
    if isinstance(call, OtherForm):
        outputs, gradients = call.convert(*outputs), ()
    return timed, [tensor.detach() for tensor in (*outputs, *gradients)]


def _compare(actual: list[Tensor], expected: list[Tensor], tolerance: float) -> None:
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=False)):
        if got.shape != wanted.shape:
            raise ValueError(f"result {index} should have shape {list(wanted.shape)}")
        pieces = zip(got.flatten().split(1 << 24), wanted.flatten().split(1 << 24), strict=True)
        norms = sum(torch.stack([(a.float() - b.float()).square().sum(), b.float().square().sum()]) for a, b in pieces)
        error, size = torch.as_tensor(norms).sqrt().tolist()
        if not error <= tolerance * size:
            raise ValueError(f"result {index} differs from plain PyTorch's by {error / max(size, 1e-30):.2g}")


def _summarise(entry: Entry, samples: list[float], floor: float) -> None:
    entry.samples = len(samples)
    if all(map(math.isfinite, samples)):
        low, entry.seconds, high = statistics.quantiles(samples, n=4, method="inclusive")
        entry.spread = (high - low) / entry.seconds
        entry.share_of_ceiling = floor / entry.seconds if floor else math.nan
