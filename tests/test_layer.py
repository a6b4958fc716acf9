"""The whole layer in eager mode."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import moe_kernels as mk
from tests.layers import D, E, N, assert_equal, dense_experts, make_layer, step
from tests.support import assert_within_rule

POLICIES = mk.routers.__all__


def plain_layer(layer, x, mask, ids):
    """Mixtral's layer and loss from their definitions, for the given choices."""
    tokens, real = x.flatten(0, -2), mask.flatten()
    with torch.autocast(x.device.type, enabled=False):
        wide = torch.promote_types(x.dtype, torch.float32)
        scores = (tokens.to(wide) @ layer.router.weight.to(wide).T).softmax(-1)
    chosen = scores.gather(1, ids.long().clamp(min=0))
    y = dense_experts(layer.experts, tokens, ids, chosen / chosen.sum(1, keepdim=True)).view(x.shape)
    if layer.mix is not None:
        shares = layer.mix(x).softmax(-1).to(y.dtype)
        y = shares[..., :1] * y + shares[..., 1:] * layer.shared(x)
    elif layer.shared is not None:
        y = y + layer.shared(x)
    load = ids[real].flatten().bincount(minlength=E).to(wide) / ids[real].numel()
    return y, layer.router.balance_coef * E * (load * scores[real].mean(0)).sum()


def check_against_plain(layer, x, device, autocast=None):
    mask = torch.rand(x.shape[:-1]) < 0.8
    ids = layer.router(x, mask).experts

    def run(module, x, forward, autocast=autocast):
        def call(x, mask):
            with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
                return forward(module, x, mask)

        results = step(module, x, mask.to(x.device), call=call)
        if module.mix is not None:  # the bias's gradient is one number and its negative: too few to compare errors
            results["mix"] = torch.column_stack([results.pop("mix.weight"), results.pop("mix.bias")])
        return results

    exact = run(copy.deepcopy(layer).double(), x.double(), partial(plain_layer, ids=ids), None)
    plain = run(copy.deepcopy(layer), x, partial(plain_layer, ids=ids))
    actual = run(layer.to(device), x.to(device), mk.MoE.__call__)
    for name in exact:
        assert_within_rule(actual[name], plain[name], exact[name], name, None if name == "aux_loss" else autocast)
    return actual


@pytest.mark.parametrize("shared_mix", [None, "sum", "learned"])
def test_matches_its_definition(shared_mix, device, dtype):
    layer = make_layer("MixtralRouter", shared_mix=shared_mix, experts={"bias": shared_mix == "sum"}).to(dtype)
    check_against_plain(layer, torch.randn(3, 40, D).to(dtype), device)


@pytest.mark.parametrize("x_dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("shared_mix", [None, "learned"])
def test_autocast(x_dtype, shared_mix, device):
    layer = make_layer("MixtralRouter", shared_mix=shared_mix, experts={"bias": True})
    actual = check_against_plain(layer, torch.randn(3, 40, D).to(x_dtype), device, torch.bfloat16)
    dtypes = {name: value.dtype for name, value in actual.items()}
    assert dtypes == dict.fromkeys(actual, torch.float32) | {"output": torch.bfloat16, "x": x_dtype}


def test_backward_inside_autocast_gives_the_same_gradients(device):
    def run(whole_step):
        layer, x = make_layer().to(device), torch.randn(24, D).bfloat16().to(device)
        with torch.autocast(device, torch.bfloat16, enabled=whole_step):
            return step(layer, x, call=torch.autocast(device, torch.bfloat16)(layer))

    inside, outside = run(True), run(False)
    for name in outside:  # the router's own product follows autocast there, as torch's do
        assert_within_rule(inside[name], outside[name], outside[name].double(), name, torch.bfloat16)


@pytest.mark.parametrize("shape", [(D,), (5, D), (2, 3, 4, D)])
def test_any_leading_axes_and_strides(shape, device):
    layer = make_layer("MixtralRouter").to(device)
    x = torch.randn(*shape, 2, device=device)[..., 0]
    torch.testing.assert_close(layer(x)[0], layer(x.reshape(-1, D).contiguous())[0].view(shape))


@pytest.mark.parametrize("policy", POLICIES)
def test_no_tokens(policy, device):
    layer = make_layer(policy, shared_mix="learned", experts={"bias": True}).to(device)
    for shape in [(0, D), (2, 0, D), (0, 3, D)]:
        results = step(layer, torch.empty(shape, device=device))
        assert results["output"].shape == shape
        assert not any(value.any() for value in results.values())


def state_after_update(layer):
    mk.update_routers(layer)
    return dict(layer.named_buffers())


def check_checkpointing(policy, reentrant, device):
    def run(checkpointed):
        layer = make_layer(policy, shared_mix="sum").to(device)
        x, mask = torch.randn(2, 12, D).to(device), (torch.rand(2, 12) < 0.8).to(device)
        call = partial(checkpoint, layer, use_reentrant=reentrant) if checkpointed else layer
        results = step(layer, x, mask, call=call)
        return results | copy.deepcopy(layer.router.pending) | state_after_update(layer)

    torch.testing.assert_close(run(True), run(False))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("policy", POLICIES)
def test_checkpointing_changes_nothing(policy, reentrant):
    check_checkpointing(policy, reentrant, "cpu")


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("policy", ["DeepSeekV3Router", "GShardRouter"])
def test_checkpointing_changes_nothing_on_cuda(policy, reentrant, cuda):
    check_checkpointing(policy, reentrant, cuda)


def test_accumulation_equals_one_pass(device):
    whole, accumulated = (make_layer(balance_coef=0.1).to(device) for _ in range(2))
    x = torch.randn(2, 12, D, device=device)
    step(whole, x)
    for _ in range(4):
        step(accumulated, x, scale=1024 / 4)
    for parameter, expected in zip(accumulated.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(parameter.grad / 1024, expected.grad)
    assert_equal(accumulated.router.pending["counts"], 4 * whole.router.pending["counts"])
    assert_equal(state_after_update(accumulated), state_after_update(whole))


@pytest.mark.parametrize("frozen", ["router", "experts"])
def test_frozen_parts_get_no_gradient_and_change_no_other(frozen, device):
    x = torch.randn(24, D, device=device)
    expected = step(make_layer().to(device), x)
    layer = make_layer().to(device)
    getattr(layer, frozen).requires_grad_(False)
    assert_equal(step(layer, x), {name: None if name.startswith(frozen) else it for name, it in expected.items()})


@pytest.mark.parametrize("how", ["initialise", "load", "assign"])
def test_meta_device_set_up(how, device):
    with torch.device("meta"):
        layer = make_layer(shared_mix="learned")
        assert layer(torch.empty(3, 5, D))[0].shape == (3, 5, D)
    assert all(tensor.is_meta for tensor in layer.state_dict().values())

    source = make_layer(shared_mix="learned").to(device)
    if how != "assign":
        layer.to_empty(device=device)
    if how == "initialise":
        for module in layer.modules():
            getattr(module, "reset_parameters", lambda: None)()
        assert not layer.router.bias.any() and 0 < layer.experts.w_up.abs().max() <= D**-0.5
        source.load_state_dict(layer.state_dict())
    else:
        layer.load_state_dict(copy.deepcopy(source.state_dict()), assign=how == "assign")
    x = torch.randn(24, D, device=device)
    assert_equal(step(layer, x), step(source, x))
    assert_equal(state_after_update(layer), state_after_update(source))


@pytest.mark.parametrize("assign", [False, True])
def test_state_dict_round_trip_keeps_the_bias_in_fp32(assign, device, dtype, tmp_path):
    bias = 7 + 0.001 * torch.arange(E, device=device)  # all equal in 16 bits
    layer = make_layer(shared_mix="sum").to(device)
    layer.router.bias.copy_(bias)
    torch.save(layer.to(dtype).state_dict(), tmp_path / "layer.pt")

    loaded = make_layer(shared_mix="sum").to(device, dtype)
    nn.init.zeros_(loaded.experts.w_up)
    loaded.load_state_dict(torch.load(tmp_path / "layer.pt"), assign=assign)
    assert_equal(loaded.router.bias, bias)
    x = torch.randn(8, D).to(device, dtype)
    assert_equal(loaded(x), layer(x))


def test_a_whole_layer_can_be_pickled(tmp_path):
    layer, x = make_layer("STMoERouter", shared_mix="learned").eval(), torch.randn(2, 8, D)
    torch.save(layer, tmp_path / "layer.pt")
    assert_equal(torch.load(tmp_path / "layer.pt", weights_only=False)(x), layer(x))


def test_a_second_derivative_is_refused():
    x = torch.randn(4, D, requires_grad=True)
    (gradient,) = torch.autograd.grad(make_layer()(x)[0].square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.sum().backward()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda router: mk.MoE(router, mk.Experts(E + 1, D, N)), "router's num_experts, 8, got 9"),
        (lambda router: mk.MoE(router, mk.Experts(E, D + 1, N)), "router's hidden_size, 32, got 33"),
        (lambda router: mk.MoE(router, mk.Experts(E, D, N), shared_mix="mean"), "shared_mix must be"),
        (lambda router: mk.MoE(router, mk.Experts(E, D, N), shared_mix="learned"), "needs a shared expert"),
        (lambda router: mk.Experts(E, D, 0), "expert_size must be positive"),
        (lambda router: mk.Experts(E, D, N, activation="tanh"), "activation must be one of swiglu"),
        (lambda router: mk.Experts(E, D, N, activation="relu", limit=1.0), "limit must be"),
        (lambda router: mk.Experts(E, D, N, limit=0.0), "limit must be positive"),
    ],
)
def test_bad_construction(build, message):
    with pytest.raises(ValueError, match=message):
        build(mk.routers.MixtralRouter(D, E))


def test_bad_input(device):
    layer, x = make_layer().to(device), torch.randn(2, 3, D, device=device)
    with pytest.raises(ValueError, match="x must have shape"):
        layer(x[..., 1:])
    with pytest.raises(ValueError, match="mask must have"):
        layer(x, torch.ones(3, 2, dtype=torch.bool, device=device))
    for wrong in (torch.bfloat16, torch.float64, torch.int64):
        with pytest.raises(RuntimeError, match=r"fused_experts: \w+ must have dtype"):
            layer(x.to(wrong))
    assert layer(x)[0].isfinite().all()
