import json
import math

import pytest
import torch

import moe_kernels as mk
from bench import __main__ as command
from bench import machine, timing
from bench.cases import BENCHMARKS
from bench.peers import plain
from bench.workload import MODELS, Model, Workload

TINY = ["--model", "64,32,8,2", "--tokens", "24", "--seconds", "0", "--warm"]


@pytest.fixture(autouse=True)
def _small_ceilings(monkeypatch):
    monkeypatch.setattr(machine, "COPY_BYTES", 1 << 20)
    monkeypatch.setattr(timing, "CACHE_FLUSH_BYTES", 1 << 10)
    monkeypatch.setattr(machine.Machine, "_gemm", lambda self, dtype: machine.Probe(lambda: None, 1e-6, 1e12))


def run(tmp_path, *arguments):
    status = command.main([*arguments, "--json", str(tmp_path / "results.json")])
    return status, json.loads((tmp_path / "results.json").read_text())["results"]


def failures(results):
    entries = [(result["benchmark"], entry) for result in results for entry in result["entries"]]
    return {(name, entry["name"]): entry["failure"] for name, entry in entries if entry["failure"]}


def test_every_benchmark_agrees_with_its_peers(device, tmp_path):
    options = ["--device", device, "--mode", "forward", "train", "--peers", "^(torch|transformers)[^,]*$"]
    status, results = run(tmp_path, *TINY, *options, "--plot", str(tmp_path / "plot.png"))
    assert (status, failures(results)) == (0, {})
    assert {result["benchmark"] for result in results} == {benchmark.name for benchmark in BENCHMARKS}
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert device == "cuda" or all(result["speedup"] > 0 for result in results)


@pytest.mark.parametrize("name", ["gpt-oss", "switch"])
def test_other_layouts(monkeypatch, tmp_path, name):
    monkeypatch.setitem(MODELS, name, Model(**vars(MODELS[name]) | {"d": 32, "n": 16}))
    status, results = run(tmp_path, "experts.*|layer", *TINY, "--model", name, "--device", "cpu", "--mode", "train")
    assert (status, failures(results)) == (0, {})


def test_a_failing_peer_is_a_line_and_our_wrong_result_an_exit_code(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(plain, "grouped_mm", lambda *_: 1 / 0)
    status, results = run(tmp_path, "grouped_gemm", *TINY, "--device", "cpu")
    assert status == 0 and list(failures(results)) == [("grouped_gemm", "torch grouped_mm")]
    assert "ZeroDivisionError" in capsys.readouterr().out

    right = mk.grouped_gemm
    monkeypatch.setattr(mk, "grouped_gemm", lambda *arguments: right(*arguments).roll(1, 0))
    status, results = run(tmp_path, "grouped_gemm", *TINY, "--device", "cpu")
    assert status == 1 and "differs" in failures(results)["grouped_gemm", "grouped_gemm"]


def test_a_time_that_is_not_finite_is_missing(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(timing.Timer, "once", lambda *_, **__: math.nan)
    status, (result,) = run(tmp_path, "make_plan", *TINY, "--device", "cpu")
    assert status == 0 and result["speedup"] is None and result["entries"][0]["seconds"] is None
    assert "nan" not in capsys.readouterr().out.lower()


@pytest.mark.parametrize("name", ["granite", "qwen3", "mixtral", "switch"])
def test_a_skewed_load_is_a_real_models(name):
    model = Model(**vars(MODELS[name]) | {"d": 256})
    counts = Workload(model, 4096, "fp32", "skewed", "forward", "cpu").ids.flatten().bincount()
    assert 2.3 <= counts.max() * model.num_experts / counts.sum() <= 3.5


def test_peak_memory_counts_what_is_freed_on_the_way(device):
    peak = timing.Timer(device).peak_bytes(lambda: torch.ones(1 << 18, device=device).sum())
    assert 1 << 20 <= peak < 1.1 * (1 << 20)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["nothing"], "matches no benchmark"), (["("], "no regular expression"), (["--model", "8,8,2,3"], "k <= E")],
)
def test_bad_arguments(capsys, arguments, message):
    with pytest.raises(SystemExit):
        command.main(arguments)
    assert message in capsys.readouterr().err
