"""`Experts` on float8 weights."""

import copy

import pytest
import torch
import torch.distributed as dist

import moe_kernels as mk
from tests.layers import D, assert_equal, dense_experts, make_layer
from tests.support import assert_within_rule

SIZES = (3, 144, 80)  # two blocks, the second ragged, along both sides of w_up

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def inputs(device="cpu", dtype=torch.float32):
    x, ids, weights = torch.randn(5, SIZES[1]).to(dtype), torch.randint(SIZES[0], (5, 2)), torch.rand(5, 2)
    return x.to(device), ids.to(device), weights.to(device)


def test_matches_the_dequantised_weights(device, dtype):
    experts = mk.Experts(*SIZES, bias=True, dtype=dtype)
    torch.nn.init.normal_(experts.b_up)
    rounded = copy.deepcopy(experts).double()
    for name in ("w_up", "w_down"):
        getattr(rounded, name).copy_(mk.dequantize_fp8(*mk.quantize_fp8(getattr(experts, name)), torch.float64))
    x, ids, weights = inputs(dtype=dtype)
    exact, plain = (
        dense_experts(rounded, x.double(), ids, weights.double()),
        dense_experts(rounded.to(dtype), x, ids, weights),
    )

    assert experts.to(device).quantize_fp8_() is experts
    assert experts.w_up.element_size() == experts.w_down.element_size() == 1
    assert_within_rule(experts(x.to(device), ids.to(device), weights.to(device)), plain, exact)


def test_casts_move_the_weights_but_leave_their_bits(device):
    experts = mk.Experts(*SIZES, bias=True).quantize_fp8_()
    before, arguments = copy.deepcopy(dict(experts.named_buffers())), inputs(device)
    expected = experts.to(device)(*arguments)
    model = torch.nn.Sequential(experts).to(device, torch.bfloat16)
    assert experts.b_up.dtype == experts(*inputs(device, torch.bfloat16)).dtype == torch.bfloat16
    model.half().double().float()
    assert_equal(experts.quantize_fp8_()(*arguments), expected)
    assert_equal(dict(experts.cpu().named_buffers()), before)


@pytest.mark.parametrize("target", ["plain", "quantised", "meta"])
def test_state_dict_round_trip(target, device, tmp_path):
    experts, arguments = mk.Experts(*SIZES, device=device).quantize_fp8_(), inputs(device)
    torch.save(experts.state_dict(), tmp_path / "experts.pt")
    loaded = mk.Experts(*SIZES, device="meta" if target == "meta" else device)
    if target == "quantised":
        loaded.quantize_fp8_()
    loaded.load_state_dict(torch.load(tmp_path / "experts.pt"), assign=target == "meta")
    assert loaded.w_up.dtype == torch.float8_e4m3fn and loaded.w_up_scale.dtype == torch.float32
    assert_equal(loaded(*arguments), experts(*arguments))


def test_in_a_layer_under_autocast_compile_and_export():
    layer, x = make_layer().eval(), torch.randn(6, D)
    layer.experts.quantize_fp8_()
    assert_equal(torch.export.export(layer, (x,)).module()(x), layer(x))
    with torch.autocast("cpu", torch.bfloat16):
        expected = layer(x)
        assert expected[0].dtype == torch.bfloat16
        assert_equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), expected)


def test_errors_change_nothing():
    odd = mk.Experts(2, 32, 24)
    with pytest.raises(ValueError, match="multiples of 16, got 32 and 24"):
        odd.quantize_fp8_()
    assert odd.w_up.dtype == odd.w_down.dtype == torch.float32

    plain, quantised = mk.Experts(*SIZES), mk.Experts(*SIZES).quantize_fp8_()
    before = copy.deepcopy([plain.state_dict(), quantised.state_dict()])
    with pytest.raises(ValueError, match="w_up must be float8"):
        quantised.load_state_dict(plain.state_dict(), strict=False)
    with pytest.raises(ValueError, match="must have w_down_scale"):
        plain.load_state_dict({k: v for k, v in quantised.state_dict().items() if k != "w_down_scale"}, strict=False)
    with pytest.raises(RuntimeError, match="size mismatch for w_up"):
        plain.load_state_dict(mk.Experts(2, 32, 16).quantize_fp8_().state_dict())
    with pytest.raises(RuntimeError, match="cannot be initialised"):
        quantised.reset_parameters()
    assert_equal([plain.state_dict(), quantised.state_dict()], before)

    x, ids, weights = inputs()
    with torch.enable_grad(), pytest.raises(ValueError, match="for inference"):
        quantised(x.requires_grad_(), ids, weights)


def test_sharded_experts_are_refused():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(ValueError, match="float8 needs whole experts"):
            mk.parallel.ExpertParallel(mk.Experts(*SIZES)).quantize_fp8_()
    finally:
        dist.destroy_process_group()
