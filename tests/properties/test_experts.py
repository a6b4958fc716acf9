"""Moving and multiplying rows. On integers every fp32 sum is exact in any order, so each result has one right value."""

from functools import partial

import torch

import moe_kernels as mk
from moe_kernels.build import usable_tiles
from moe_kernels.reference import experts as reference
from moe_kernels.reference import permute as moves
from tests.ops.cases import ACTIVATIONS, offsets_of
from tests.properties.drawing import FLOATS, assert_equal, assert_within, for_all
from tests.support import outputs_and_gradients


def integers(dtype, *shape, most=3):
    return torch.randint(-most, most + 1, shape).to(dtype)


def sparse_signs(dtype, *shape):
    """At most three entries of 1 or -1 in each row and each column of the last two axes."""
    rows, columns = shape[-2:]
    side = max(rows, columns)
    places = torch.rand(*shape[:-2], 3, side).argsort(-1)[..., :rows].mT
    signs = integers(dtype, *places.shape, most=1)
    return torch.zeros(*shape[:-1], side, dtype=dtype).scatter(-1, places, signs)[..., :columns].contiguous()


def widened(case):
    return {name: value.double() if value.is_floating_point() else value for name, value in case.items()}


def tile_of(draw):
    return draw.one_of(None, *usable_tiles("cuda")) if draw.device == "cuda" else None


def assert_exact(draw, function, exact_function, case, most=3):
    """The output and every gradient are those of float64, rounded once."""
    probe = integers(torch.float64, *exact_function(**widened(case)).shape, most=most)
    exact, _ = outputs_and_gradients(exact_function, widened(case), probe)
    actual, _ = outputs_and_gradients(function, draw.all_placed(case), draw.placed(probe))
    assert all(actual[name].dtype == case[name].dtype for name in actual.keys() & case.keys())
    assert_equal(actual, {name: value.to(actual[name].dtype) for name, value in exact.items()})


@for_all
def test_moving_tokens(draw):
    tokens, k, experts = draw.size(0, 20, 67), draw.size(1, 4, 33), draw.size(1, 6)
    width, dtype, capacity = draw.size(0, 40, 64, 257, 520), draw(FLOATS), draw.one_of(None, 0, 2, 9)
    ids = draw.ids(tokens, k, experts).to(draw.device)
    plan = mk.make_plan(ids, experts, capacity=capacity, capacity_group_size=draw.divisor(tokens))
    weights = {"weights": integers(draw(FLOATS), tokens, k)} if draw.flag() else {}
    if capacity is None or draw.flag():
        names, maps = (
            ("permute", "unpermute", "rows"),
            {"row_of_slot": plan.row_of_slot, "slot_of_row": plan.slot_of_row},
        )
    else:
        names = "capacity_scatter", "capacity_gather", "buf"
        maps = {"place_of_slot": plan.place_of_slot, "slot_of_place": plan.slot_of_place}
    maps = {name: value.cpu() for name, value in maps.items()}
    tokens_case = {"x": integers(dtype, tokens, width)}
    rows_case = {names[2]: integers(dtype, *[*maps.values()][1].shape, width)} | weights
    for name, case in zip(names, (tokens_case, rows_case), strict=False):
        assert_exact(draw, getattr(torch.ops.moe_kernels, name), getattr(moves, name), case | maps)


def gemm_case(draw, dtype, outputs, inputs):
    sizes = [draw.size(0, 17, 64, 129, 300) * draw.one_of(1, 1, 0) for _ in range(draw.size(1, 4))]
    case = {
        "rows": integers(dtype, sum(sizes) + draw.one_of(0, 5), inputs),
        "w": integers(dtype, len(sizes), outputs, inputs),
        "offsets": offsets_of(sizes),
    }
    return case | ({"bias": integers(dtype, len(sizes), outputs)} if draw.flag() else {})


@for_all
def test_grouped_gemm(draw):
    large = (64, 136, 264) if draw.device == "cuda" else (64, 129, 264, 520)
    step = draw.one_of(1, 8)
    outputs, inputs = (draw.size(1, 40 // step) * step if draw.flag() else draw.one_of(*large) for _ in range(2))
    case = gemm_case(draw, draw(FLOATS), outputs, inputs)
    assert_exact(draw, partial(mk.grouped_gemm, tile=tile_of(draw)), reference.grouped_gemm, case)


@for_all
def test_grouped_gemm_in_fp8(draw):
    dtype, outputs, inputs = draw(FLOATS), 16 * draw.size(1, 10), 16 * draw.size(1, 18)
    case = gemm_case(draw, dtype, outputs, inputs)
    scale = 2.0 ** torch.randint(-2, 2, (len(case["w"]), -(-outputs // 128), -(-inputs // 128)))
    placed = draw.all_placed(case)
    placed["w"], case["w"] = placed["w"].to(torch.float8_e4m3fn), case["w"].to(torch.float8_e4m3fn)
    exact = reference.grouped_gemm(**widened(case) | {"w": mk.dequantize_fp8(case["w"], scale, torch.float64)})
    assert_equal(mk.grouped_gemm(**placed, w_scale=draw.placed(scale), tile=tile_of(draw)), exact.to(dtype))


def experts_case(draw, dtype, activation):
    """No value between the two products, in either direction, passes 100, so every dtype holds the integers."""
    tokens, k, experts, step = draw.size(0, 12, 70, 150), draw.size(1, 3, 9), draw.size(1, 5), draw.one_of(1, 8)
    d, n = (draw.size(1, 40 // step, 136 // step) * step for _ in range(2))
    pre_width = 2 * n if activation in reference.GATED else n
    case = {
        "x": integers(dtype, tokens, d, most=1),
        "experts": draw.ids(tokens, k, experts),
        "weights": integers(draw(FLOATS), tokens, k, most=1),
        "w_up": sparse_signs(dtype, experts, pre_width, d),
        "w_down": sparse_signs(dtype, experts, d, n),
    }
    widths = {"b_up": pre_width, "b_down": d}
    return case | {name: integers(dtype, experts, width, most=1) for name, width in widths.items() if draw.flag()}


def plain_experts(x, experts, weights, w_up, w_down, **options):
    plan = mk.make_plan(experts, len(w_up))
    return reference.fused_experts(
        x, weights, w_up, w_down, plan.offsets, plan.row_of_slot, plan.slot_of_row, **options
    )


@for_all
def test_fused_experts_on_integers(draw):
    activation = draw.one_of("relu", "relu2")
    fused = partial(mk.fused_experts, activation=activation, batch_invariant=draw.flag(), tile=tile_of(draw))
    case = experts_case(draw, draw(FLOATS), activation)
    assert_exact(draw, fused, partial(plain_experts, activation=activation), case, most=1)


@for_all
def test_every_activation(draw):
    """The pre-activation is exact and at most 4, so activations and slopes are bounded, and so is each term's error."""
    activation, dtype = draw.one_of(*ACTIVATIONS), draw(FLOATS)
    options = {"activation": activation, "limit": draw.one_of(None, 1.5) if activation in reference.GATED else None}
    case = experts_case(draw, dtype, activation)
    probe = integers(torch.float64, *case["x"].shape, most=1)
    exact, _ = outputs_and_gradients(partial(plain_experts, **options), widened(case), probe)
    fused = partial(mk.fused_experts, **options, tile=tile_of(draw))
    actual, _ = outputs_and_gradients(fused, draw.all_placed(case), probe)

    def magnitudes(x, experts, weights, w_up, w_down, b_up=None, b_down=None):
        """The same sums over absolute terms, with (1 + gate) * (2 + up) above each activation and its slopes."""
        plan = mk.make_plan(experts, len(w_up))
        pre = reference.grouped_gemm(moves.permute(x, plan.row_of_slot, plan.slot_of_row), w_up, plan.offsets, b_up)
        gate, up = (pre, pre) if activation in reference.UNGATED else pre.chunk(2, 1)
        gate, up = (pre[:, ::2], pre[:, 1::2]) if activation == "swiglu_oai" else (gate, up)
        rows = reference.grouped_gemm((1 + gate) * (2 + up), w_down, plan.offsets, b_down)
        return moves.unpermute(rows, plan.row_of_slot, plan.slot_of_row, weights)

    absolute = {name: value.abs() if value.is_floating_point() else value for name, value in widened(case).items()}
    sums, _ = outputs_and_gradients(magnitudes, absolute, probe.abs())
    for name, value in actual.items():
        # Three roundings to the dtype, and in fp32 the curve's own error and one rounding for each term of a sum.
        terms = case["experts"].numel() + sum(case["w_up"].shape[1:])
        eps = max(torch.finfo(dtype).eps, torch.finfo(value.dtype).eps)
        assert_within(value, exact[name], (1.5 * eps + (16 + terms) * 2**-24) * sums[name], name)
