"""What is particular to the CPU kernels: their thresholds, threads, vector levels and use of torch's BLAS."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import moe_kernels as mk
from moe_kernels.reference import experts as reference
from moe_kernels.reference.permute import unpermute
from tests.ops.cases import experts_inputs, gemm_inputs, offsets_of, transposed
from tests.ops.test_experts import check
from tests.support import outputs_and_gradients

LEVELS = ["baseline", "avx2", "avx512"]
ROWS = [1, 2, 3, 4, 5, 6, 7, 10, 11, 13, 16, 17, 31, 32, 33]  # every tile, and both sides of each choice of kernel


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def integers(*shape, dtype=torch.float32):
    """Sums of their products are exact in fp32 in any order, so a kernel's result is known to the bit."""
    return torch.randint(-3, 4, shape).to(dtype)


def assert_exact(function, expected, case):
    dtype = case["rows"].dtype
    probe = integers(len(case["rows"]), case["w"].shape[1])
    actual, _ = outputs_and_gradients(function, case, probe)
    widened = {name: value.double() if value.is_floating_point() else value for name, value in case.items()}
    for name, exact in outputs_and_gradients(expected, widened, probe)[0].items():
        assert torch.equal(actual[name], exact.to(dtype)), name


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize(
    ("sizes", "outputs", "inputs"),
    [
        pytest.param(ROWS, 150, 277, id="tiles"),
        pytest.param([3, 16, 40], 70, 4200, id="spans of depth"),
        pytest.param([288, 0, 289, 600], 330, 67, id="blocks of rows"),
        pytest.param([96, 97, 193], 203, 1061, id="blocks of stacked rows"),
        pytest.param([3, 17], 5000, 130, id="blocks of stacked columns"),
        pytest.param([6, 20], 13000, 3, id="blocks of columns"),
    ],
)
def test_products_are_exact_on_integers(dtype, sizes, outputs, inputs, transpose):
    w = integers(len(sizes), outputs, inputs, dtype=dtype)
    case = {
        "rows": integers(sum(sizes) + 2, inputs, dtype=dtype),
        "w": transposed(w) if transpose else w,
        "offsets": offsets_of(sizes),
        "bias": integers(len(sizes), outputs, dtype=dtype),
    }
    assert_exact(mk.grouped_gemm, reference.grouped_gemm, case)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("inputs", [37, 137])
def test_nan_beside_strided_weights_reaches_nothing(dtype, inputs, transpose):
    stack = torch.full((len(ROWS), 190, 190), torch.nan, dtype=dtype)
    w = (stack.mT if transpose else stack)[:, 1:68, 3 : 3 + inputs].copy_(integers(len(ROWS), 67, inputs))
    rows, offsets = integers(sum(ROWS), inputs, dtype=dtype), offsets_of(ROWS)
    assert_exact(mk.grouped_gemm, reference.grouped_gemm, {"rows": rows, "w": w, "offsets": offsets})


@pytest.mark.parametrize("rows", [1, 20])
def test_weights_past_2_to_the_31_elements(rows):
    step = 2**30 + 8
    w = torch.empty(2 * step + 64, dtype=torch.bfloat16)  # only the pages that are written take memory
    x = integers(3 * rows, 3, dtype=w.dtype)
    for strides in [(step, 3, 1), (3, step, 1), (3, 1, step)]:
        view = w.as_strided((3, 3, 3), strides).copy_(integers(3, 3, 3))
        offsets = offsets_of([rows] * 3)
        assert torch.equal(mk.grouped_gemm(x, view, offsets), reference.grouped_gemm(x, view.contiguous(), offsets))


@pytest.mark.parametrize("rows", [1, 7])
def test_every_fp8_value(dtype, rows):
    w = torch.zeros(1, 256, 48, dtype=torch.uint8)
    w[0, torch.arange(256), torch.arange(256) % 48] = torch.arange(256).byte()
    w, scale = w.view(torch.float8_e4m3fn), torch.tensor([[[0.5], [-2.0]]])
    out = mk.grouped_gemm(torch.ones(rows, 48, dtype=dtype), w, offsets_of([rows]), w_scale=scale)
    expected = mk.dequantize_fp8(w, scale).sum(2).to(dtype).expand(rows, -1)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("threads", [1, 5])
def test_each_fp8_block_has_its_own_scale(dtype, threads, set_threads):
    set_threads(threads)
    sizes = [1, 6, 7, 40]
    w, scale = integers(4, 336, 4240).to(torch.float8_e4m3fn), 2.0 ** torch.randint(-2, 2, (4, 3, 34))
    rows, offsets = integers(sum(sizes), 4240, dtype=dtype), offsets_of(sizes)
    exact = reference.grouped_gemm(rows.double(), w, offsets, w_scale=scale)
    assert torch.equal(mk.grouped_gemm(rows, w, offsets, w_scale=scale), exact.to(dtype))


def test_a_bias_gradient_keeps_small_terms_and_infinities():
    case = gemm_inputs([4096], 3, 1, torch.float32, bias=True)
    probe = torch.full((4096, 3), 2.0**-30)
    probe[0] = torch.tensor([1, torch.inf, 2.0**-30])
    gradient = outputs_and_gradients(mk.grouped_gemm, case, probe)[0]["bias"]
    assert gradient.tolist() == [[1 + 2.0**-18, torch.inf, 2.0**-18]]


@pytest.mark.parametrize("transpose", [False, True])
def test_many_waves_and_an_expert_that_spans_several(dtype, transpose, set_threads):
    set_threads(1)
    check(experts_inputs(2000, 72, 40, 12, 3, dtype, bias=True, transpose=transpose), "cpu")


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("tokens", [4, 2000])
def test_the_number_of_threads_changes_no_bits(dtype, tokens, transpose, set_threads):
    # The rows of each expert, or the hidden width, are too few for a product to go to torch's BLAS.
    d, n = (600, 520) if tokens == 4 else (200, 15)
    case = experts_inputs(tokens, d, n, 6, 3, dtype, bias=True, transpose=transpose)
    set_threads(1)
    alone, probe = outputs_and_gradients(mk.fused_experts, case)
    for threads in (2, 7):
        set_threads(threads)
        shared, _ = outputs_and_gradients(mk.fused_experts, case, probe)
        assert [name for name in alone if not torch.equal(alone[name], shared[name])] == []


@pytest.mark.parametrize("transpose", [False, True])
def test_batch_invariance_across_chunks_and_waves(dtype, transpose, set_threads):
    set_threads(1)
    case = experts_inputs(700, 1100, 70, 3, 2, dtype, transpose=transpose)
    run = partial(mk.fused_experts, w_up=case["w_up"], w_down=case["w_down"], batch_invariant=True)
    whole = run(case["x"], case["experts"], case["weights"])
    for tokens in (slice(0, 1), slice(690, 700), slice(300, 400)):
        assert torch.equal(run(case["x"][tokens], case["experts"][tokens], case["weights"][tokens]), whole[tokens])


@pytest.mark.parametrize("bad", [-1, -(2**31), 2**31 - 1, 120, "another"])
@pytest.mark.parametrize("field", ["slot_of_row", "row_of_slot"])
def test_a_slot_on_which_the_plan_disagrees_is_skipped(dtype, field, bad):
    case = experts_inputs(60, 24, 16, 2, 2, dtype, bias=True) | {"experts": torch.randint(2, (60, 2))}
    plan = mk.make_plan(case["experts"], 2)
    slots = torch.tensor([0, 17, 119])
    places = slots if field == "row_of_slot" else plan.row_of_slot.flatten()[slots]
    entries = getattr(plan, field).view(-1)
    entries[places] = (entries[places] + 5) % 120 if bad == "another" else bad

    actual, probe = outputs_and_gradients(partial(mk.fused_experts, plan=plan), case)
    case["experts"].view(-1)[slots] = -1
    torch.testing.assert_close(actual, outputs_and_gradients(mk.fused_experts, case, probe)[0])


def test_rows_of_a_plan_with_no_tokens():
    case = experts_inputs(0, 24, 16, 2, 2, torch.float32, bias=True)
    plan = mk.Plan(offsets_of([3, 30]), torch.zeros(0, 2).int(), torch.zeros(33).int())
    results, _ = outputs_and_gradients(partial(mk.fused_experts, plan=plan), case)
    assert not any(result.any() for result in results.values())


@pytest.mark.parametrize("width", [1024, 1030])
def test_permuting_more_than_the_caches_hold(width):
    x = torch.randn(2100, width)
    plan = mk.make_plan(torch.randint(-1, 8, (2100, 4)), 8)
    expected = x[plan.slot_of_row // 4] * (plan.slot_of_row >= 0)[:, None]
    assert torch.equal(mk.permute(x, plan), expected)


@pytest.mark.parametrize("width", [1056, 1030])
def test_summing_more_than_the_caches_hold(dtype, width):
    plan = mk.make_plan(torch.randint(-1, 8, (1100, 2)), 8)
    case = {"rows": integers(2200, width, dtype=dtype), "weights": integers(1100, 2)}
    probe, maps = integers(1100, width), {"row_of_slot": plan.row_of_slot, "slot_of_row": plan.slot_of_row}
    actual, _ = outputs_and_gradients(partial(mk.unpermute, plan=plan), case, probe)
    expected, _ = outputs_and_gradients(partial(unpermute, **maps), case, probe)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_the_level_is_torchs_own():
    capability = torch.backends.cpu.get_cpu_capability().lower()
    assert mk.build_info()["cpu_level"] == (capability if capability in LEVELS else "baseline")


@pytest.mark.parametrize(
    "setting", ["ATEN_CPU_CAPABILITY=default", "ATEN_CPU_CAPABILITY=avx2", "MOE_KERNELS_CPU_BLAS=1"]
)
def test_this_file_in_a_process_with(setting):
    name, value = setting.split("=")
    if value == "avx2" and mk.build_info()["cpu_level"] != "avx512":
        pytest.skip("AVX2 is the level of this process, or more than the processor has")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "not in_a_process"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {name: value, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
