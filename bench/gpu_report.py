"""Builds, tests, sanitises and benchmarks on a GPU, offline and inside ten minutes. Run it from a checkout.

Each stage has a time limit and writes to the report as it goes, so one that fails or hangs costs only its own share.
It needs setuptools, CMake, ninja, pybind11, pytest, pytest-xdist, hypothesis, rich and transformers to be installed.
"""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TRAINING = "--mode forward train --load even skewed"
OWN_PEERS = "--peers 'grouped_mm$|Megatron'"

# (name, seconds, arguments of `python -m bench`), the most telling first. Peers that tune themselves come last.
BENCHMARKS = [
    ("qwen3", 40, f"'experts|grouped_gemm' --model qwen3 --tokens 8192 {TRAINING} {OWN_PEERS} --tiles --energy"),
    (
        "decode",
        40,
        f"'experts|experts_fp8' --model qwen3 --tokens 1 4 16 64 256 1024 --mode forward {OWN_PEERS} --tiles",
    ),
    ("routing", 40, "'route.*|make_plan|(un)?permute|capacity.*|overhead|.*Router' --model qwen3 --seconds 0.02"),
    ("fine", 30, f"experts --model 1536,256,128,8 --tokens 24576 {TRAINING} {OWN_PEERS} --tiles"),
    ("wide", 30, f"experts --model 4096,1024,128,8 --tokens 32768 {TRAINING} {OWN_PEERS}"),
    ("mixtral", 30, f"'experts|grouped_gemm' --model mixtral --tokens 8192 {TRAINING} {OWN_PEERS}"),
    ("liger", 90, "experts --model qwen3 --tokens 8192 --peers Liger"),
    ("sonic", 90, "layer --model 1536,256,128,8 --tokens 24576 --peers SonicMoE"),
]
SMALL = "--model 64,64,8,2 --tokens 40 --seconds 0"


@dataclass(frozen=True)
class Stage:
    name: str
    log: str
    seconds: float
    command: str


def stages(small: bool, scratch: Path) -> list[Stage]:
    python = shlex.quote(sys.executable)
    pytest = f"{python} -m pytest -q -m 'cuda and not huge' -p no:cacheprovider --continue-on-collection-errors"
    sanitizer = "PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --print-limit 20"
    few = f"{pytest} tests/ops/test_experts.py -k 'many_stages or token_counts'"
    return [
        Stage("build", "build", 240, f"CUDAFLAGS=-Xptxas=-v {python} setup.py build_ext --inplace"),
        Stage("self-check", "tests", 20, f"{python} -m moe_kernels"),
        Stage("tests", "tests", 100, f"OMP_NUM_THREADS=1 {pytest} -n logical --maxprocesses 8 --maxfail 40"),
        Stage("memcheck", "sanitizer", 40, f"{sanitizer} --tool memcheck {python} -m moe_kernels"),
        Stage("racecheck", "sanitizer", 30, f"{sanitizer} --tool racecheck {few}"),
        *(
            Stage(name, "bench", seconds, f"{python} -m bench {arguments} {SMALL * small} --json {scratch / name}.json")
            for name, seconds, arguments in BENCHMARKS
        ),
    ]


def run(stage: Stage, seconds: float, log: Path) -> str:
    with log.open("a") as file:
        print(f"\n$ {stage.command}", file=file, flush=True)
        environment = os.environ | {"PYTHONUNBUFFERED": "1"}
        process = subprocess.Popen(
            stage.command, shell=True, cwd=ROOT, env=environment, stdout=file, stderr=file, start_new_session=True
        )
    try:
        return "passed" if process.wait(seconds) == 0 else "FAILED"
    except subprocess.TimeoutExpired:
        return "TIMED OUT"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.gpu_report", description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "gpu-report", help="the folder of the report")
    parser.add_argument("--seconds", type=float, default=570, help="the limit for all stages together")
    parser.add_argument("--small", action="store_true", help="tiny shapes and no limit for a stage, to rehearse")
    parser.add_argument("--only", nargs="+", metavar="STAGE", choices=[stage.name for stage in stages(False, ROOT)])
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    deadline, outcomes = time.monotonic() + options.seconds, []

    with tempfile.TemporaryDirectory() as scratch:
        for stage in stages(options.small, Path(scratch)):
            if options.only and stage.name not in options.only:
                continue
            start = time.monotonic()
            limit = deadline - start if options.small else min(stage.seconds, deadline - start)
            outcomes.append(run(stage, limit, options.out / f"{stage.log}.log") if limit > 5 else "NO TIME LEFT")
            line = f"{stage.name:12}{outcomes[-1]:14}{time.monotonic() - start:4.0f} s"
            print(line, flush=True)
            with (options.out / "summary.txt").open("a") as summary:
                print(line, file=summary)
            if results := {path.stem: json.loads(path.read_text()) for path in Path(scratch).glob("*.json")}:
                (options.out / "bench.json").write_text(json.dumps(results))
            if stage.name == "build" and outcomes[-1] != "passed":
                break
    return int(any(outcome != "passed" for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
