from functools import partial

import pytest
import torch

import moe_kernels as mk
from moe_kernels.reference import experts as reference
from tests.ops.cases import RAGGED, TILES, gemm_inputs, offsets_of, on, skip_unless_card_runs
from tests.support import assert_within_rule, check_against_reference, outputs_and_gradients, relative_error


def check(case, device, **options):
    return check_against_reference(partial(mk.grouped_gemm, **options), reference.grouped_gemm, case, device)


@pytest.mark.parametrize("transpose", [False, True])
def test_ragged_groups(device, dtype, transpose):
    check(gemm_inputs(RAGGED, 72, 136, dtype, spare_rows=9, bias=True, transpose=transpose), device)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("tile", TILES)
def test_forced_tile(cuda, dtype, tile, transpose):
    skip_unless_card_runs(tile)
    outputs, inputs = (72, 136) if dtype == torch.float32 else (264, 456)  # 456 wraps the longest ring of stages
    check(gemm_inputs([0, 130, 1, 64], outputs, inputs, dtype, spare_rows=3, transpose=transpose), cuda, tile=tile)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (9, 7), (5, 1025), (131, 24), (16, 1)])
def test_odd_widths(device, dtype, outputs, inputs, transpose):
    check(gemm_inputs([3, 0, 21], outputs, inputs, dtype, spare_rows=1, bias=True, transpose=transpose), device)


@pytest.mark.parametrize("num_experts", [100, 1100])
def test_many_experts(device, num_experts):
    sizes = [int(e % 7 == 0) * (e % 5) for e in range(num_experts)]
    check(gemm_inputs(sizes, 16, 8, torch.bfloat16, spare_rows=2), device)


def test_every_height_of_the_last_band_of_tiles(cuda):
    check(gemm_inputs([16 * tiles - 3 for tiles in range(7, 23)], 72, 8, torch.bfloat16), cuda, tile="sm80_16x32")


@pytest.mark.parametrize("rows", [0, 5])
def test_no_rows_in_any_group(device, dtype, rows):
    results = check(gemm_inputs([0, 0], 16, 24, dtype, spare_rows=rows, bias=True), device)
    assert not any(result.any() for result in results.values())


def test_views_at_any_alignment_and_stride(device):
    case = on(device, gemm_inputs([40, 33], 32, 24, torch.bfloat16, bias=True))
    expected = mk.grouped_gemm(**case)

    def shifted(tensor):
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)

    def strided(tensor):
        return torch.stack([tensor, tensor], -1)[..., 0]

    def padded(tensor):
        return torch.cat([tensor, tensor], -1)[..., : tensor.shape[-1]]

    for view in (shifted, strided, padded):
        for name in case:
            torch.testing.assert_close(mk.grouped_gemm(**case | {name: view(case[name])}), expected)
    shared = case["w"][:1].expand(2, -1, -1)
    torch.testing.assert_close(mk.grouped_gemm(**case | {"w": shared}), mk.grouped_gemm(**case | {"w": shared.clone()}))


def test_gradient_of_a_sum(device):
    case = on(device, gemm_inputs([5, 3], 8, 16, torch.float32))
    mk.grouped_gemm(case["rows"].requires_grad_(), case["w"], case["offsets"]).sum().backward()
    torch.testing.assert_close(case["rows"].grad[7], case["w"][1].sum(0))


@pytest.mark.parametrize("sizes", [[0, 5, 0, 3, 0], [0, 100, 0, 150, 0]])
def test_nan_in_spare_rows_and_freed_memory_reaches_nothing(device, dtype, sizes):
    case = on(device, gemm_inputs(sizes, 16, 24, dtype, spare_rows=8, bias=True))
    probe = torch.randn(sum(sizes) + 8, 16)
    case["rows"][-8:] = probe[-8:] = torch.nan
    runs = []
    for _ in range(2):
        dirt = [torch.full_like(case[name], torch.nan) for name in ("rows", "w", "bias")]
        del dirt
        runs.append(outputs_and_gradients(mk.grouped_gemm, case, probe)[0])
    for name, result in runs[0].items():
        assert result.isfinite().all() and torch.equal(result, runs[1][name])
    assert not runs[0]["output"][-8:].any() and not runs[0]["rows"][-8:].any()
    assert not runs[0]["w"][::2].any() and not runs[0]["bias"][::2].any()


def test_each_row_meets_its_own_expert(device, dtype):
    sizes = [1, 0, 127, 129, 65]
    factors = torch.arange(1, 6, dtype=dtype)
    rows, w = torch.randn(sum(sizes), 16).to(dtype), factors[:, None, None] * torch.eye(16, dtype=dtype)
    out = mk.grouped_gemm(rows.to(device), w.to(device), offsets_of(sizes).to(device))
    assert torch.equal(out.cpu(), rows * factors.repeat_interleave(torch.tensor(sizes))[:, None])


def test_zeros_fail_the_rule(dtype):
    exact = torch.ones(4, dtype=torch.float64)
    with pytest.raises(AssertionError, match="relative error"):
        assert_within_rule(torch.zeros(4, dtype=dtype), exact.to(dtype), exact)


@pytest.fixture
def tf32():
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    yield
    torch.backends.cuda.matmul.fp32_precision = before


@pytest.mark.parametrize("tile", ["sm80_128x128", "sm80_64x64", "sm80_16x32"])
def test_tf32_where_torch_allows_it(cuda, tf32, tile):
    case = gemm_inputs([70, 9], 40, 200, torch.float32)
    exact, probe = outputs_and_gradients(
        reference.grouped_gemm, case | {name: case[name].double() for name in ("rows", "w")}
    )
    actual, _ = outputs_and_gradients(partial(mk.grouped_gemm, tile=tile), on(cuda, case), probe)
    for name in exact:
        assert 1e-5 < relative_error(actual[name], exact[name]) < 2**-10


@pytest.mark.parametrize("sizes", [[2, 0, 1], [130, 0, 20]])
def test_fp8_weights(device, dtype, sizes):
    case = gemm_inputs(sizes, 144, 272, dtype, bias=True)
    w, scale = mk.quantize_fp8(case["w"] * torch.linspace(0.01, 1, 272) * torch.linspace(1, 0.1, 144)[:, None])
    case |= {"w": w, "w_scale": scale}
    exact = reference.grouped_gemm(**case | {name: case[name].double() for name in ("rows", "bias")})
    assert_within_rule(mk.grouped_gemm(**on(device, case)), reference.grouped_gemm(**case), exact)


@pytest.mark.parametrize("tile", ["sm80_128x128", "sm80_64x64", "sm80_16x64", "sm80_16x32"])
def test_every_fp8_value_is_read_exactly(device, dtype, tile):
    w = torch.zeros(1, 256, 16, dtype=torch.uint8)
    w[0, torch.arange(256), torch.arange(256) % 16] = torch.arange(256, dtype=torch.uint8)
    w = w.view(torch.float8_e4m3fn)
    case = {"rows": torch.ones(1, 16, dtype=dtype), "w": w, "offsets": offsets_of([1]), "w_scale": torch.ones(1, 2, 1)}
    out = mk.grouped_gemm(**on(device, case), tile=tile)
    torch.testing.assert_close(out.cpu(), w.to(dtype).sum(2), rtol=0, atol=0, equal_nan=True)


BAD_OFFSETS = [[1, 2, 8], [0, 5, 3], [0, 4, 300], [0, -7, 2**31 - 1], [-(2**31), 2**31 - 1, 4]]


@pytest.mark.parametrize("offsets", BAD_OFFSETS)
def test_bad_offsets_are_an_error_on_the_cpu(offsets):
    with pytest.raises(RuntimeError, match="grouped_gemm: offsets must"):
        mk.grouped_gemm(torch.ones(8, 4), torch.ones(2, 4, 4), torch.tensor(offsets).int())


@pytest.mark.parametrize("offsets", BAD_OFFSETS)
@pytest.mark.parametrize("rows", [8, 200])
def test_bad_offsets_stay_inside_the_tensors_on_cuda(cuda, offsets, rows):
    case = gemm_inputs([rows, 0], 16, 16, torch.bfloat16, bias=True) | {"offsets": torch.tensor(offsets).int()}
    results, _ = outputs_and_gradients(mk.grouped_gemm, on(cuda, case))
    assert all(result.isfinite().all() for result in results.values())


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("rows", torch.ones(2, 4, 4), "rows must have shape"),
        ("rows", torch.ones(8, 4).double(), "rows must have dtype float32 or bfloat16 or float16, got float64"),
        ("w", torch.ones(2, 6, 5), r"w must have shape .* = \[\*, \*, 4\], got \[2, 6, 5\]"),
        ("w", torch.ones(2, 6, 4).half(), "w must have dtype float32, got float16"),
        ("w", torch.ones(2, 0, 4), "w must not be empty"),
        ("w", torch.ones(2, 6, 4).to(torch.float8_e4m3fn), "w_scale must be given"),
        ("w_scale", torch.ones(2, 1, 1), "w must have dtype float8_e4m3fn"),
        ("offsets", torch.tensor([0, 8]).int(), r"offsets must have shape \[num_experts \+ 1\] = \[3\], got \[2\]"),
        ("offsets", torch.tensor([0, 4, 8]), "offsets must have dtype int32, got int64"),
        ("bias", torch.ones(6), "bias must have shape"),
    ],
)
def test_errors_name_the_argument(device, name, value, message):
    with pytest.raises(RuntimeError, match=message):
        mk.grouped_gemm(**on(device, gemm_inputs([4, 4], 6, 4, torch.float32) | {name: value}))


def test_mixed_devices(cuda):
    case = gemm_inputs([4, 4], 6, 4, torch.float32)
    with pytest.raises(RuntimeError, match="offsets must be on the device of rows, cuda:0, got cpu"):
        mk.grouped_gemm(**on(cuda, case) | {"offsets": case["offsets"]})


@pytest.mark.parametrize("transpose", [False, True])
def test_opcheck(device, transpose):
    case = on(device, gemm_inputs([5, 0, 3], 8, 16, torch.float32, bias=True, transpose=transpose))
    arguments = tuple(value.requires_grad_(value.is_floating_point()) for value in case.values())
    torch.library.opcheck(torch.ops.moe_kernels.grouped_gemm, arguments)
