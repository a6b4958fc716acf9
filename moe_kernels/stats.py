"""Seeing the balance: statistics for each layer, gathered on the device."""

import math
from os import PathLike
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_kernels.ops.route import Routing
from moe_kernels.ops.tally import SCALARS, tally
from moe_kernels.routers.base import Router

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class RoutingStats:
    """Counts what every router in `model` does from now until `close`, in training and in evaluation.

    Counting is one launch a layer, and never waits for the device. Only `summary` and `plot` do. Masked tokens are left
    out. Drops are also counted for each of `parts` equal parts of a sequence.
    """

    def __init__(self, model: nn.Module, *, parts: int = 4) -> None:
        if not 1 <= parts <= 1024:
            raise ValueError(f"RoutingStats: parts must be from 1 to 1024, got {parts}")
        self._routers = {name or "router": it for name, it in model.named_modules() if isinstance(it, Router)}
        if not self._routers:
            raise ValueError("RoutingStats: model must hold a router of moe_kernels.routers, got none")
        self._counters = {name: _Counter(router, parts) for name, router in self._routers.items()}
        for name, router in self._routers.items():
            router.observers += (self._counters[name],)

    def summary(
        self, *, reset: bool = False, per_expert: bool = True, group: "dist.ProcessGroup | None" = None
    ) -> dict[str, float]:
        """A flat dict of "<router's name>/<statistic>", for TensorBoard or W&B. A ratio of nothing is 0.

        Args:
            reset: start counting afresh.
            per_expert: include "load/<expert>", each expert's choices before drops.
            group: sum over these ranks, which must all make the call. None is this rank alone.
        """
        summary: dict[str, float] = {}
        for name, layer in self._read(group).items():
            values = layer.rates() | {f"drop_rate_by_position/{i}": rate for i, rate in enumerate(layer.drop_rates())}
            if per_expert:
                values |= {f"load/{expert}": count for expert, count in enumerate(layer.load)}
            summary |= {f"{name}/{statistic}": float(value) for statistic, value in values.items()}
        if reset:
            self.reset()
        return summary

    def plot(self, path: str | PathLike[str] | None = None) -> "Figure":
        """Draws each layer's load, rates and drops by position, and saves that if given a path. Needs matplotlib."""
        from moe_kernels.stats_plot import draw

        figure = draw(self._read(None))
        if path is not None:
            figure.savefig(path)
        return figure

    def reset(self) -> None:
        for counter in self._counters.values():
            counter.totals.zero_()

    def close(self) -> None:
        """Stops counting. What was counted can still be read."""
        for name, router in self._routers.items():
            router.observers = tuple(it for it in router.observers if it is not self._counters[name])

    def __enter__(self) -> "RoutingStats":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read(self, group: "dist.ProcessGroup | None") -> dict[str, "LayerCounts"]:
        """All layers in one transfer."""
        totals = [counter.totals for counter in self._counters.values()]
        joined = torch.cat([total.to(totals[0].device) for total in totals])
        if group is not None:
            dist.all_reduce(joined, group=group)
        rows = joined.cpu().split([len(total) for total in totals])
        return {name: it.named(row) for (name, it), row in zip(self._counters.items(), rows, strict=True)}


class LayerCounts(NamedTuple):
    scalars: dict[str, int]
    load: list[int]
    offered: list[int]  # by part of the sequence
    dropped: list[int]

    def rates(self) -> dict[str, float]:
        counts, slots, experts = self.scalars, sum(self.load), len(self.load)
        entropy = sum(count / slots * math.log(slots / count) for count in self.load if count)
        return {
            "tokens": counts["tokens"],
            "overload": _ratio(max(self.load) * experts, slots),
            "dead_experts": self.load.count(0) if slots else 0,
            "entropy": _ratio(entropy, math.log(experts)),
            "experts_per_token": _ratio(slots - sum(self.dropped), counts["tokens"]),
            "drop_rate": _ratio(sum(self.dropped), slots),
            "reroute_rate": _ratio(counts["rerouted"], slots),
            "unrouted_rate": _ratio(counts["unrouted"], counts["tokens"]),
            "repeat_rate": _ratio(counts["repeats"], counts["pairs"]),
        }

    def relative_load(self) -> list[float]:
        slots = sum(self.load)
        return [_ratio(count * len(self.load), slots) for count in self.load]

    def drop_rates(self) -> list[float]:
        return list(map(_ratio, self.dropped, self.offered))


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


class _Counter:
    def __init__(self, router: Router, parts: int) -> None:
        self.num_experts, self.parts = router.num_experts, parts
        device = "cpu" if router.weight.is_meta else router.weight.device
        with torch.inference_mode(False):
            self.totals = torch.zeros(len(SCALARS) + self.num_experts + 2 * parts, dtype=torch.int64, device=device)

    def __call__(self, routing: Routing, mask: Tensor | None, sequence: int) -> None:
        if not torch.compiler.is_compiling() and torch._C._current_graph_task_id() >= 0:
            return  # checkpointing is repeating a forward pass
        if self.totals.device != routing.choices.device:
            with torch.inference_mode(False):
                self.totals = self.totals.to(routing.choices.device)
        tally(self.totals, routing.choices, routing.experts, mask, self.num_experts, sequence, self.parts)

    def named(self, totals: Tensor) -> LayerCounts:
        scalars, *others = (it.tolist() for it in totals.split([len(SCALARS), self.num_experts, *[self.parts] * 2]))
        return LayerCounts(dict(zip(SCALARS, scalars, strict=True)), *others)
