"""Trains one small MoE language model under each balancing policy, and plots loss, overload and drops.

The text is the Python reference manual that ships with the interpreter, read as bytes. Every policy gets the same
initial weights and the same batches. It takes about three minutes on one core.
"""

import argparse
import math
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from torch import Tensor

import moe_kernels as mk
from moe_kernels import routers

from .tiny_model import NUM_EXPERTS, SEQUENCE, WIDTH, TinyModel

BATCH, LEARNING_RATE, CHECKS = 16, 0.005, 10

# Each policy has its own defaults, but k is 2 unless the policy is about another k. The published bias rate is for runs
# a hundred times longer.
POLICIES: dict[str, dict[str, Any]] = {name.removesuffix("Router"): {} for name in routers.__all__ if name != "Router"}
POLICIES |= {"DeepSeekMoE": {"k": 2}, "DeepSeekV2": {"k": 2}, "DeepSpeed": {"k": 2}, "Sinkhorn": {"k": 2}}
POLICIES |= {name: {"k": 2, "bias_rate": 0.005} for name in ("DeepSeekV3", "HardwareAware", "LossFree")}
POLICIES |= {"TopP": {"k": 4}}
UNBALANCED = "none"


class Check(NamedTuple):
    """On the validation text. Overload is that of the worst layer, and the rest are means over layers."""

    step: int
    loss: float
    overload: float
    drop_rate: float
    experts_per_token: float


def make_router(policy: str) -> routers.Router:
    if policy == UNBALANCED:
        return routers.Router(WIDTH, NUM_EXPERTS, balance_coef=0.0)
    return getattr(routers, f"{policy}Router")(WIDTH, NUM_EXPERTS, **POLICIES[policy])


def load_text() -> tuple[Tensor, Tensor]:
    """Training bytes, and validation sequences. Topics repeat one another, so each paragraph is kept once."""
    paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n"))
    lines = [" ".join(paragraph.split()) for paragraph in paragraphs]

    def encode(part: list[str]) -> Tensor:
        return torch.tensor(list("\n".join(part).encode()))

    training = encode([line for index, line in enumerate(lines) if index % 20])
    return training, encode(lines[::20]).unfold(0, SEQUENCE + 1, SEQUENCE)


def loss_on(model: TinyModel, sequences: Tensor) -> tuple[Tensor, Tensor]:
    logits, aux_loss = model(sequences[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1), sequences[:, 1:].flatten()), aux_loss


@torch.no_grad()
def check(model: TinyModel, validation: Tensor, step: int) -> Check:
    with mk.RoutingStats(model.eval()) as stats:
        loss = sum(loss_on(model, batch)[0].item() * len(batch) for batch in validation.split(BATCH)) / len(validation)
    model.train()
    summary = stats.summary(per_expert=False)

    def layers(statistic: str) -> list[float]:
        return [value for name, value in summary.items() if name.endswith(f"/{statistic}")]

    means = (statistics.mean(layers(name)) for name in ("drop_rate", "experts_per_token"))
    return Check(step, loss, max(layers("overload")), *means)


def train(policy: str, text: tuple[Tensor, Tensor], steps: int, seed: int, advance: Callable[[], None]) -> list[Check]:
    training, validation = text
    torch.manual_seed(seed)
    model = TinyModel(lambda: make_router(policy)).to(training.device)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    windows = training.unfold(0, SEQUENCE + 1, 1)
    checks = []
    for step, starts in enumerate(torch.randint(len(windows), (steps, BATCH)), 1):
        warm_up, decay = min(1, 20 * step / steps), 0.55 + 0.45 * math.cos(math.pi * step / steps)
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * warm_up * decay
        loss, aux_loss = loss_on(model, windows[starts])
        (loss + aux_loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        mk.update_routers(model)
        if step * CHECKS // steps > (step - 1) * CHECKS // steps:
            checks.append(check(model, validation, step))
        advance()
    return checks


def table(results: dict[str, list[list[Check]]]) -> Table:
    grid = Table("Policy", "Loss", "Range", "Overload", "Dropped", "Experts a token", box=box.MARKDOWN)
    for policy, runs in results.items():
        losses = [run[-1].loss for run in runs]
        _, loss, overload, dropped, used = map(statistics.mean, zip(*(run[-1] for run in runs), strict=True))
        spread = max(losses) - min(losses)
        grid.add_row(policy, f"{loss:.3f}", f"{spread:.3f}", f"{overload:.2f}", f"{dropped:.1%}", f"{used:.2f}")
    return grid


def plot(results: dict[str, list[list[Check]]], path: Path) -> None:
    """A row for each policy and a dot for each seed, beside the overload's course through training."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(12, 1.4 + 0.25 * len(results)), layout="constrained")
    *panels, course = figure.subplots(1, 4, sharey=True)
    titles = {"loss": "Validation loss (nats a byte)", "overload": "Busiest expert / mean", "drop_rate": "Dropped"}
    for axes, (field, title) in zip(panels, titles.items(), strict=True):
        for row, (policy, runs) in enumerate(results.items()):
            values = [getattr(run[-1], field) for run in runs]
            axes.plot(values, [row] * len(runs), "o-", color="tab:red" if policy == UNBALANCED else "tab:blue", ms=4)
        axes.set_title(title, fontsize=10)
        axes.grid(alpha=0.3)
    panels[0].set_yticks(range(len(results)), list(results))
    panels[2].xaxis.set_major_formatter(PercentFormatter(1, decimals=0))

    overloads = torch.tensor([[[it.overload for it in run] for run in runs] for runs in results.values()]).mean(1)
    steps = next(iter(results.values()))[0][-1].step
    extent = (0, steps, len(results) - 0.5, -0.5)
    figure.colorbar(
        course.imshow(overloads.tolist(), cmap="OrRd", vmin=1, aspect="auto", extent=extent, interpolation="none")
    )
    course.set_title("Busiest expert / mean, by step", fontsize=10)
    figure.savefig(path, dpi=100)


def main(arguments: list[str] | None = None) -> int:
    names = [UNBALANCED, *POLICIES]
    parser = argparse.ArgumentParser("python -m bench.policies", description=__doc__)
    parser.add_argument("--policy", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names))
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=1, help="runs of each policy")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--plot", type=Path, default=Path("policies.png"), metavar="FILE")
    options = parser.parse_args(arguments)
    if options.steps < 1 or options.seeds < 1:
        parser.error("--steps and --seeds must be positive")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: there is no CUDA device")
    if not options.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {options.plot.parent}")

    training, validation = (part.to(options.device) for part in load_text())
    console, results = Console(), {}
    with Progress(console=console, transient=True, refresh_per_second=2) as progress:
        task = progress.add_task("", total=len(options.policy) * options.seeds * options.steps)
        for policy in options.policy:
            progress.update(task, description=f"{policy:15}")
            results[policy] = [
                train(policy, (training, validation), options.steps, seed, lambda: progress.advance(task))
                for seed in range(options.seeds)
            ]
    console.print(table(results))
    plot(results, options.plot)
    console.print(f"{len(training):,} bytes of training text. The plot is in {options.plot}.", highlight=False)
    return 0


if __name__ == "__main__":
    sys.exit(main())
