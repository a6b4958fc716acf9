from functools import partial

import pytest
import torch
import torch.nn.functional as F

import moe_kernels as mk
from moe_kernels.reference import experts as reference
from tests.ops.cases import ACTIVATIONS, TILES, experts_inputs, on, skip_unless_card_runs
from tests.support import assert_within_rule, check_against_reference, outputs_and_gradients


def loop_over_experts(x, experts, weights, w_up, w_down, b_up=None, b_down=None, activation="swiglu", limit=None):
    y = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, weights.dtype))
    for expert in range(len(w_up)):
        token, choice = torch.where(experts == expert)
        pre = F.linear(x[token], w_up[expert], None if b_up is None else b_up[expert])
        hidden = reference.activate(pre, activation, limit)
        rows = F.linear(hidden, w_down[expert], None if b_down is None else b_down[expert])
        y = y.index_add(0, token, rows * weights[token, choice, None])
    return y.to(x.dtype)


def check(case, device, activation="swiglu", limit=None, **options):
    shared = {"activation": activation, "limit": limit}
    function = partial(mk.fused_experts, **shared, **options)
    return check_against_reference(function, partial(loop_over_experts, **shared), case, device)


@pytest.mark.parametrize("tokens", [8, 90])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(device, dtype, activation, tokens):
    check(experts_inputs(tokens, 40, 72, 4, 3, dtype, activation=activation, bias=True), device, activation)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("tile", TILES)
def test_every_activation_on_every_tile(cuda, tile, activation):
    skip_unless_card_runs(tile)
    case = experts_inputs(100, 72, 136, 3, 2, torch.bfloat16, activation=activation, bias=activation == "swiglu_oai")
    check(case, cuda, activation, tile=tile)


@pytest.mark.parametrize("activation", ["swiglu", "swiglu_oai", "relu2"])
@pytest.mark.parametrize("tile", TILES)
def test_transposed_weights_on_every_tile(cuda, tile, activation):
    skip_unless_card_runs(tile)
    case = experts_inputs(100, 72, 136, 3, 2, torch.half, activation=activation, bias=True, transpose=True)
    check(case, cuda, activation, tile=tile)


@pytest.mark.parametrize("tile", TILES)
def test_many_stages_and_tiles(cuda, tile):
    skip_unless_card_runs(tile)
    check(experts_inputs(240, 456, 264, 3, 2, torch.bfloat16), cuda, tile=tile)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize(("tokens", "d", "n"), [(1, 200, 136), (17, 200, 136), (700, 136, 200)])
def test_token_counts(device, tokens, d, n, transpose):
    results = check(experts_inputs(tokens, d, n, 5, 2, torch.bfloat16, transpose=transpose), device)
    assert results["w_up"].is_contiguous() != transpose and results["w_down"].is_contiguous() != transpose


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("activation", ["swiglu", "swiglu_oai", "gelu"])
@pytest.mark.parametrize(("tokens", "d", "n"), [(16, 7, 1), (30, 33, 75), (30, 16, 4)])
def test_odd_widths(device, dtype, tokens, d, n, activation, transpose):
    case = experts_inputs(tokens, d, n, 3, 2, dtype, activation=activation, bias=True, transpose=transpose)
    check(case, device, activation)


@pytest.mark.parametrize("tokens", [2, 20])
def test_more_choices_than_lanes(device, tokens):
    check(experts_inputs(tokens, 16, 8, 40, 35, torch.bfloat16), device)


@pytest.mark.parametrize("activation", ["swiglu", "swiglu_oai"])
def test_limit(device, activation):
    check(experts_inputs(40, 24, 16, 3, 2, torch.float32), device, activation, limit=0.5)


def test_gpt_oss_clamps_at_seven(device):
    case = experts_inputs(40, 24, 16, 3, 2, torch.float32)
    check(case | {"x": 6 * case["x"]}, device, "swiglu_oai")


@pytest.mark.parametrize("tokens", [2, 50])
def test_weights_in_the_dtype_of_x(device, dtype, tokens):
    case = experts_inputs(tokens, 32, 24, 4, 2, dtype)
    check(case | {"weights": case["weights"].to(dtype), "experts": case["experts"].int()}, device)


@pytest.mark.parametrize("tokens", [0, 2, 80])
def test_nothing_routed(device, dtype, tokens):
    case = experts_inputs(tokens, 64, 16, 3, 2, dtype, bias=True)
    results = check(case | {"experts": torch.full((tokens, 2), 3)}, device)
    assert not any(result.any() for result in results.values())


def test_skipped_slots_add_nothing(device, dtype):
    case = experts_inputs(40, 16, 8, 3, 2, dtype, bias=True) | {"experts": torch.tensor([[0, 3], [-1, 3]] * 20)}
    case["x"][1::2] = case["weights"][1::2] = torch.nan
    results = check(case, device)
    assert not results["output"][1::2].any() and not results["x"][1::2].any()
    assert results["weights"].flatten().ne(0).tolist() == [True, False, False, False] * 20


@pytest.mark.parametrize("trained", ["x", "weights", "w_up", "w_down", "b_up", "b_down"])
@pytest.mark.parametrize("tokens", [5, 150])
def test_one_gradient_alone(device, trained, tokens):
    case = on(device, experts_inputs(tokens, 32, 24, 3, 2, torch.bfloat16, bias=True))
    together, probe = outputs_and_gradients(mk.fused_experts, case)
    leaf = case[trained].requires_grad_()
    (alone,) = torch.autograd.grad(mk.fused_experts(**case), leaf, probe.to(device))
    assert torch.equal(alone, together[trained])


@pytest.mark.parametrize("tokens", [3, 300])
def test_inference_equals_training_and_runs_repeat(device, tokens):
    case = on(device, experts_inputs(tokens, 72, 136, 4, 3, torch.bfloat16, bias=True))
    first, probe = outputs_and_gradients(mk.fused_experts, case)
    for _ in range(2):  # the simulator orders warps and blocks differently in each launch
        again, _ = outputs_and_gradients(mk.fused_experts, case, probe)
        assert all(torch.equal(first[name], again[name]) for name in first)
    assert torch.equal(mk.fused_experts(**case), first["output"])


@pytest.mark.parametrize("transpose", [False, True])
def test_batch_invariance(device, dtype, transpose):
    case = on(device, experts_inputs(300, 136, 40, 4, 2, dtype, bias=True, transpose=transpose))

    def run(tokens):
        sliced = {name: case[name][tokens] for name in ("x", "experts", "weights")}
        return mk.fused_experts(**case | sliced, batch_invariant=True)

    whole = run(slice(None))
    for tokens in (slice(0, 1), slice(299, 300), slice(0, 7), slice(293, 300), slice(100, 160)):
        assert torch.equal(run(tokens), whole[tokens])


@pytest.mark.parametrize("activation", ["swiglu", "swiglu_oai", "relu2"])
@pytest.mark.parametrize("tokens", [1, 40, 170])
def test_fp8_weights(device, dtype, tokens, activation):
    case = experts_inputs(tokens, 144, 80, 3, 2, dtype, activation=activation)
    quantized, dequantized = dict(case), dict(case)
    for name in ("w_up", "w_down"):
        uneven = torch.linspace(0.05, 2, case[name].shape[1])[:, None] * torch.linspace(2, 0.05, case[name].shape[2])
        quantized[name], quantized[f"{name}_scale"] = mk.quantize_fp8(case[name] * uneven)
        dequantized[name] = mk.dequantize_fp8(quantized[name], quantized[f"{name}_scale"])

    def expected(dtype):
        cast = {name: dequantized[name].to(dtype) for name in ("x", "w_up", "w_down")}
        return loop_over_experts(**case | cast, activation=activation)

    actual = mk.fused_experts(**on(device, quantized), activation=activation)
    assert_within_rule(actual, expected(dtype), expected(torch.float64))


def test_fp8_gives_no_gradient():
    case = experts_inputs(2, 16, 16, 3, 2, torch.bfloat16)
    case["w_up"], case["w_up_scale"] = mk.quantize_fp8(case["w_up"])
    case["x"].requires_grad_()
    with pytest.raises(ValueError, match="w_up_scale and w_down_scale are for inference"):
        mk.fused_experts(**case)


def test_saves_little_more_than_x_and_the_pre_activation(device):
    tokens, d, n, k = 64, 256, 128, 4
    case = on(device, experts_inputs(tokens, d, n, 4, k, torch.bfloat16))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        mk.fused_experts(**{name: value.requires_grad_(value.is_floating_point()) for name, value in case.items()})
    activations = [tensor for tensor in saved if tensor is not case["w_up"] and tensor is not case["w_down"]]
    assert sum(tensor.untyped_storage().nbytes() for tensor in activations) <= 1.05 * (2 * d + 4 * k * n) * tokens


def test_the_reference_operator_agrees(device):
    case = on(device, experts_inputs(20, 16, 8, 3, 2, torch.float32))
    plan = mk.make_plan(case.pop("experts"), 3)
    arguments = (*case.values(), plan.offsets, plan.row_of_slot, plan.slot_of_row)
    torch.testing.assert_close(torch.ops.moe_kernels.fused_experts(*arguments), reference.fused_experts(*arguments))


@pytest.mark.parametrize("transpose", [False, True])
def test_opcheck(device, transpose):
    case = on(device, experts_inputs(6, 16, 8, 3, 2, torch.float32, bias=True, transpose=transpose))
    plan = mk.make_plan(case.pop("experts").clamp(0, 2), 3)
    *tensors, b_up, b_down = (value.requires_grad_() for value in case.values())
    arguments = (*tensors, plan.offsets, plan.row_of_slot, plan.slot_of_row, b_up, b_down)
    torch.library.opcheck(torch.ops.moe_kernels.fused_experts, arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(5, 16)}, "x must have shape"),
        ({"weights": torch.ones(4, 3)}, "weights must have shape"),
        ({"weights": torch.ones(4, 2).long()}, "weights must have dtype"),
        ({"experts": torch.ones(4, 2)}, "experts must have dtype"),
        ({"w_up": torch.ones(3, 8, 16)}, r"w_up must have shape \[experts, 2n, d\] = \[3, 16, 16\], got \[3, 8, 16\]"),
        ({"w_up": torch.ones(16, 16)}, "w_up must have shape"),
        ({"w_down": torch.ones(3, 8, 16)}, "w_down must have shape"),
        ({"w_down": torch.ones(3, 16, 8).half()}, "w_down must have dtype float32"),
        ({"b_up": torch.ones(3, 8)}, "b_up must have shape"),
        ({"b_down": torch.ones(16)}, "b_down must have shape"),
        ({"activation": "swish"}, "activation must be one of swiglu, .*got 'swish'"),
        ({"limit": -1.0}, "limit must be positive"),
        ({"tile": "huge"}, "tile must be one of"),
    ],
)
def test_errors_name_the_argument(change, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        mk.fused_experts(**experts_inputs(4, 16, 8, 3, 2, torch.float32) | change)


@pytest.mark.parametrize(("tokens", "num_experts"), [(5, 3), (4, 4)])
def test_a_plan_for_other_tokens_or_experts_is_an_error(tokens, num_experts):
    plan = mk.make_plan(torch.zeros(tokens, 2, dtype=torch.int32), num_experts)
    with pytest.raises((ValueError, RuntimeError), match="fused_experts: plan"):
        mk.fused_experts(**experts_inputs(4, 16, 8, 3, 2, torch.float32), plan=plan)
