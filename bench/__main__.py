"""Times moe_kernels beside its peers on the same inputs, and checks that all give the same result.

With no options it takes about a minute. Options with several values multiply.
"""

import argparse
import contextlib
import itertools
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track

from . import report, runner
from .cases import BENCHMARKS
from .contest import Benchmark
from .machine import Machine
from .timing import Timer
from .workload import DTYPES, MODELS, Model, Workload

FEWEST_TRAINED_TOKENS = 256  # unless --mode asks for training


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def model(text: str) -> Model:
    if text in MODELS:
        return MODELS[text]
    with contextlib.suppress(ValueError):
        d, n, num_experts, k = map(positive, text.split(","))
        if k <= num_experts:
            return Model(text, d, n, num_experts, k)
    raise argparse.ArgumentTypeError(f"must be one of {', '.join(MODELS)}, or d,n,E,k with k <= E; got {text!r}")


def expression(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no regular expression: {error}") from None


def parse(arguments: list[str] | None) -> argparse.Namespace:
    names = ", ".join(benchmark.name for benchmark in BENCHMARKS)
    parser = argparse.ArgumentParser("python -m bench", description=__doc__, epilog=f"Benchmarks: {names}.")
    add = parser.add_argument
    add("filter", nargs="?", type=expression, default=".*", help="a regular expression for whole benchmark names")
    add("--model", nargs="+", type=model, default=[MODELS["granite"]], help=f"{', '.join(MODELS)}, or d,n,E,k")
    add("--tokens", nargs="+", type=positive, help="default: each benchmark's own")
    add("--dtype", nargs="+", choices=DTYPES, default=["bf16"])
    add("--load", nargs="+", choices=["even", "skewed"], default=["skewed"])
    add("--mode", nargs="+", choices=["forward", "train"], help="train is forward and backward")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--threads", type=positive, default=torch.get_num_threads())
    add("--peers", type=expression, default="^(?!.*compiled)", help="a regular expression; '.' adds torch.compile")
    add("--seconds", type=float, default=0.1, help="of timing for each contender")
    add("--warm", action="store_true", help="do not empty the caches before each call")
    add("--tiles", action="store_true", help="also force each of the GEMM's tiles")
    add("--energy", action="store_true", help="also measure joules a call on a GPU, for the JSON")
    add("--json", type=Path, metavar="FILE", help="rewritten after every case")
    add("--plot", type=Path, metavar="FILE")
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: there is no CUDA device")
    for name, path in (("--json", options.json), ("--plot", options.plot)):
        if path and not path.parent.is_dir():
            parser.error(f"{name}: there is no folder {path.parent}")
    if not next(cases(options), None):
        parser.error(f"filter {options.filter!r} matches no benchmark in these modes. The names are {names}")
    return options


def cases(options: argparse.Namespace) -> Iterator[tuple[Benchmark, tuple]]:
    """With the arguments of each `Workload`, in an order that makes a model's weights once."""
    chosen = [benchmark for benchmark in BENCHMARKS if re.fullmatch(options.filter, benchmark.name)]
    for shape, dtype, benchmark in itertools.product(options.model, options.dtype, chosen):
        default_tokens = benchmark.cuda_tokens if options.device == "cuda" else benchmark.cpu_tokens
        modes = options.mode or ["forward", "train"]
        for tokens, load, mode in itertools.product(options.tokens or default_tokens, options.load, modes):
            if mode == "forward" or (benchmark.trains and (options.mode or tokens >= FEWEST_TRAINED_TOKENS)):
                yield benchmark, (shape, tokens, dtype, load, mode, options.device)


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    torch.set_num_threads(options.threads)
    console = Console(width=None if sys.stdout.isatty() else 150)
    method = runner.Method(options.peers, options.seconds, not options.warm, options.tiles, options.energy)
    results: list[runner.Result] = []

    # A graph cannot be captured on the default stream.
    with torch.cuda.stream(torch.cuda.Stream()) if options.device == "cuda" else contextlib.nullcontext():
        machine = Machine(Timer(options.device))
        description = machine.describe()
        console.print(report.heading(description), markup=False, highlight=False)
        try:
            # A bar that refreshed itself would take a core from the calls being timed.
            for benchmark, work in track(
                list(cases(options)), "Timing", console=console, transient=True, auto_refresh=False
            ):
                results.append(runner.run(benchmark, Workload(*work), machine, method))
                if options.json:
                    report.write_json(options.json, description, results)
        finally:
            console.print(report.table(results))

    if options.plot:
        report.write_plot(options.plot, description, results)
    return int(any(entry.is_our_fault for result in results for entry in result.entries))


if __name__ == "__main__":
    sys.exit(main())
