"""Results as a table, as JSON and as a plot."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich import box
from rich.markup import escape
from rich.table import Table

from .runner import Result

MISSING = "-"


def label(result: Result) -> str:
    work = result.workload
    return f"{result.benchmark}: {work.model.name}, T={work.tokens}, {work.dtype_name}, {work.load}, {work.mode}"


def table(results: list[Result]) -> Table:
    """A section for each result. "Ratio" is a contender's time over that of our first interface."""
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    grid.add_column("Case and contender", overflow="fold")
    for heading in ("Median", "Spread", "Ratio", "Of ceiling", "Peak MB"):
        grid.add_column(heading, justify="right", no_wrap=True)
    for result in results:
        throttled = " (throttled)" if result.card and result.card["throttling"] else ""
        grid.add_row(label(result) + throttled, "", "", _number(result.speedup, "{:.2f}x"), style="bold")
        for entry in result.entries:
            name = f"  {'mk ' if entry.side == 'ours' else ''}{entry.name}{' (graph)' if entry.graph else ''}"
            if entry.failure:
                grid.add_row(escape(f"{name}: {entry.failure[:110]}"), style="red" if entry.is_our_fault else "dim")
                continue
            grid.add_row(
                name,
                _duration(entry.seconds),
                _number(entry.spread, "{:.0%}"),
                _number(entry.seconds / result.entries[0].seconds, "{:.2f}"),
                _number(entry.share_of_ceiling, "{:.0%}"),
                f"{(entry.peak_bytes or 0) / 1e6:.1f}",
            )
    return grid


def heading(machine: dict[str, Any]) -> str:
    packages = ", ".join(f"{name} {version}" for name, version in machine["packages"].items())
    copy = _number(max(machine["copy_bytes_per_second"].values()) / 1e9, "{:.1f} GB/s")
    return "\n".join([f"{machine['device']}, {machine['threads']} threads, copy {copy}; {packages}", *machine["notes"]])


def write_json(path: Path, machine: dict[str, Any], results: list[Result]) -> None:
    """A number that is not finite becomes null."""
    document = {"machine": machine, "results": [asdict(result) | {"speedup": result.speedup} for result in results]}
    path.write_text(json.dumps(json.loads(json.dumps(document), parse_constant=lambda _: None), indent=1))


def write_plot(path: Path, machine: dict[str, Any], results: list[Result]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.2 + 0.22 * len(results)), layout="constrained")
    axes = figure.subplots()
    for row, result in enumerate(results):
        if result.fastest_peer and math.isfinite(result.speedup):
            axes.barh(row, result.speedup - 1, left=1, color="tab:blue" if result.speedup >= 1 else "tab:red")
            text = f" {result.speedup:.1f}x {result.fastest_peer.name}"
            axes.text(max(result.speedup, 1), row, text, va="center", fontsize=7)
    finite = [result.speedup for result in results if math.isfinite(result.speedup)]
    axes.set_xscale("log", base=2)
    axes.set(xlim=(min([0.5, *finite]), 4 * max([1, *finite])), ylim=(len(results) - 0.5, -0.5))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(results)), [label(result) for result in results], fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_title(f"Speed over the fastest peer: {machine['device']}, {machine['threads']} threads", fontsize=9)
    figure.savefig(path, dpi=110)


def _number(value: float, form: str) -> str:
    return form.format(value) if math.isfinite(value) else MISSING


def _duration(seconds: float) -> str:
    return _number(seconds * 1e6, "{:.1f} µs") if seconds < 1e-3 else _number(seconds * 1e3, "{:.2f} ms")
