import contextlib
import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

import moe_kernels as mk
from moe_kernels.parallel import ExpertParallel, choose_degree, clip_grad_norm_, parallelize
from tests.parallel import cases
from tests.parallel.cases import WIDTH, Stack, make_layer
from tests.parallel.training import SET_UPS, pyramid, sgd, train_beside_one_process, with_fsdp


@pytest.mark.parametrize("set_up", SET_UPS)
def test_training_equals_one_process(world, set_up):
    plain = pyramid(capacity_factor=1.0 if world == 2 else None)
    model = SET_UPS[set_up](copy.deepcopy(plain))
    train_beside_one_process(model, plain, sgd(model), sgd(plain), steps=2)
    assert plain.layers[0].router.bias.any()


@pytest.mark.parametrize("world", [2])
@pytest.mark.parametrize("set_up", ["ep+ddp", "ep+fsdp"])
@pytest.mark.parametrize("router", ["DeepSeekV3Router", "QuantileRouter", "SkyworkRouter", "HardwareAwareRouter"])
def test_balancing_state_equals_that_of_one_process(world, router, set_up):
    plain = Stack(make_layer(router=getattr(mk.routers, router)))
    before = torch.cat([buffer.flatten() for buffer in plain.buffers()])
    model = SET_UPS[set_up](copy.deepcopy(plain))
    train_beside_one_process(model, plain, sgd(model), sgd(plain), steps=2)
    assert not torch.equal(before, torch.cat([buffer.flatten() for buffer in plain.buffers()]))


@pytest.mark.parametrize("world", [2])
@pytest.mark.parametrize("set_up", ["ddp", "fsdp", "ep+ddp", "ep+fsdp"])
def test_each_rank_uses_one_expert(world, device, set_up):
    group = cases.group_on(device)
    plain = Stack(make_layer(4, k=1, router=mk.routers.LossFreeRouter))
    with torch.no_grad():
        plain.embed.weight.copy_(torch.eye(WIDTH))
        plain.layers[0].router.weight.copy_(torch.eye(4, WIDTH))
    inner = copy.deepcopy(plain.to(device))
    model = SET_UPS[set_up](inner)
    for last in (False, True):
        xs = [(torch.randn(4, WIDTH) / 10 + 3 * torch.eye(WIDTH)[rank]).to(device) for rank in range(world)]
        with model.no_sync() if "ddp" in set_up and not last else contextlib.nullcontext():
            cases.loss_of(*model(xs[dist.get_rank()])).backward()
        cases.backward_in_one_process(plain, xs)
    cases.assert_same_gradients(inner, plain)

    router = inner.layers[0].router
    counts = router.pending["counts"].clone()
    assert counts[dist.get_rank()] == counts.sum() == 8
    dist.all_reduce(counts, group=group)
    assert counts.tolist() == plain.layers[0].router.pending["counts"].tolist() == [8, 8, 0, 0]
    mk.update_routers(model)
    assert torch.equal(router.bias.cpu(), torch.tensor([-1, -1, 1, 1]) * 0.001)


@pytest.mark.parametrize("world", [2])
@pytest.mark.parametrize(("norm_type", "expected"), [(2, 13), (1, 19), (float("inf"), 12)])
def test_one_clipping_norm(world, device, norm_type, expected):
    group, tensor = cases.group_on(device), partial(torch.tensor, device=device)
    experts = ExpertParallel(mk.Experts(2, 1, 1, activation="relu", device=device), group)
    experts.w_up.grad = DTensor.from_local(tensor([[[3.0 + dist.get_rank()]]]), experts.mesh, [Shard(0)])
    replicated = nn.Parameter(tensor([0.0]))
    replicated.grad = tensor([12.0])
    norm = clip_grad_norm_([*experts.parameters(), replicated], 1.0, norm_type)
    assert type(norm) is torch.Tensor and norm.item() == pytest.approx(expected)
    cases.assert_close(replicated.grad, tensor([12 / expected]))
    cases.assert_close(cases.whole(experts.w_up.grad).flatten(), tensor([3, 4]) / expected)


@pytest.mark.parametrize("world", [2])
def test_one_ranks_infinite_gradient_is_an_error_on_all(world):
    experts = ExpertParallel(mk.Experts(2, 1, 1))
    experts.w_up.grad = torch.ones_like(experts.w_up)
    experts.w_up.grad.to_local().div_(dist.get_rank())
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(experts.parameters(), 1.0, error_if_nonfinite=True)


@pytest.mark.parametrize("world", [4])
def test_fully_shard_by_hand_on_slices_of_a_mesh(world):
    plain, mesh = Stack(make_layer()), init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "ep"))
    model = copy.deepcopy(plain)
    model.layers[0].experts = fully_shard(ExpertParallel(model.layers[0].experts, mesh["ep"]), mesh=mesh["dp"])
    train_beside_one_process(fully_shard(model), plain, sgd(model), sgd(plain))
    with pytest.raises(ValueError, match="sharded the experts on dimension 0"):
        model.layers[0].experts.rebalance(torch.arange(8))


@pytest.mark.parametrize("world", [4])
def test_fsdp_from_the_meta_device_in_mixed_precision(world):
    with torch.device("meta"):
        model = pyramid()
    with_fsdp(parallelize(model), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    for module in model.to_empty(device="cpu").modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    experts, seen = model.layers[1].experts, []
    assert len(experts.w_up.full_tensor().flatten(0, 1).unique(dim=0)) == 6 * 16
    experts.register_forward_hook(lambda module, args, y: seen.extend([args[2].dtype, y.dtype]))
    cases.loss_of(*model(torch.randn(9, WIDTH))).backward()
    assert seen == [torch.float32, torch.bfloat16]
    assert {parameter.grad.dtype for parameter in model.parameters()} == {torch.float32}
    assert 0 < clip_grad_norm_(model.parameters(), 1.0) < torch.inf


@pytest.mark.parametrize("set_up", ["ep+ddp", "ep+fsdp"])
def test_training_goes_on_through_a_new_placement(world, set_up):
    plain = pyramid()
    inner = copy.deepcopy(plain)
    model = SET_UPS[set_up](inner)
    optimizers = sgd(model), sgd(plain)
    for load in ([9, 8, 7, 1, 1, 2, 3, 4], [1, 1, 2, 9, 9, 8, 3, 3]):
        train_beside_one_process(model, plain, *optimizers)
        for layer in inner.layers[:2]:
            before = layer.experts.placement
            assert layer.experts.rebalance(load[: layer.experts.num_experts], optimizer=optimizers[0]) != before
    train_beside_one_process(model, plain, *optimizers)


@pytest.mark.parametrize(
    ("num_experts", "world_size", "max_degree", "degree"),
    [
        (32, 128, None, 32),
        (64, 128, None, 64),
        (256, 128, None, 128),
        (60, 8, None, 4),
        (7, 8, None, 1),
        (24, 12, 5, 4),
    ],
)
def test_choose_degree(num_experts, world_size, max_degree, degree):
    assert choose_degree(num_experts, world_size, max_degree=max_degree) == degree


@pytest.mark.parametrize("world", [4])
def test_parallelize_gives_each_layer_its_degree(world):
    assert [layer.experts.mesh.shape for layer in parallelize(pyramid()).layers] == [(1, 4), (2, 2), (4, 1)]
    tied = Stack(make_layer(), make_layer())
    tied.layers[1].experts = tied.layers[0].experts
    first, second = (layer.experts for layer in parallelize(tied, max_degree=2, max_tokens=5).layers)
    assert first is second and first.mesh.shape == (2, 2) and first.max_tokens == 5
    with pytest.raises(ValueError, match="model must contain a plain Experts"):
        parallelize(tied)
    with pytest.raises(ValueError, match="max_degree must be positive"):
        parallelize(pyramid(), max_degree=0)


class InPlaceStack(Stack):
    def forward(self, x):
        x = self.embed(x)[None]
        y, _ = self.layers[0](x)
        return y.add_(x)[0].clone(), 0


@pytest.mark.parametrize("world", [2])
def test_the_output_of_a_sharded_layer_may_be_changed_in_place(world):
    """FSDP2's hook on the output would be lost if that were a view."""
    plain, xs = InPlaceStack(make_layer()), cases.batches((5, 5))
    model = with_fsdp(copy.deepcopy(plain))
    cases.loss_of(*model(xs[dist.get_rank()])).backward()
    cases.backward_in_one_process(plain, xs)
    cases.assert_same_gradients(model, plain)
