"""Small models, and their comparison with one process. Every rank has the same seed, so each can build the whole."""

import contextlib
import copy
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import moe_kernels as mk

WIDTH = 16


def make_layer(num_experts=8, k=3, *, shared=False, router=mk.routers.Router, expert_size=8, **settings):
    experts = mk.Experts(num_experts, WIDTH, expert_size, bias=True)
    for bias in (experts.b_up, experts.b_down):
        nn.init.normal_(bias, std=0.1)
    mlp = nn.Sequential(nn.Linear(WIDTH, 8), nn.Tanh(), nn.Linear(8, WIDTH)) if shared else None
    return mk.MoE(router(WIDTH, num_experts, k=k, **settings), experts, mlp)


class Stack(nn.Module):
    """Residual MoE layers, called as one is."""

    def __init__(self, *layers):
        super().__init__()
        self.embed, self.layers = nn.Linear(WIDTH, WIDTH), nn.ModuleList(layers)

    def forward(self, x):
        x, total = self.embed(x), 0
        for layer in self.layers:
            y, aux_loss = layer(x)
            x, total = x + y, total + aux_loss
        return x, total


def spread(layer, group=None, **options):
    """A copy of `layer` with its experts over the ranks."""
    layer = copy.deepcopy(layer)
    layer.experts = mk.parallel.ExpertParallel(layer.experts, group, **options)
    return layer


def group_on(device, backend="gloo"):
    """All ranks. On CUDA a group that, like NCCL's, carries no CPU tensors."""
    if device == "cpu":
        return dist.group.WORLD
    torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    return dist.new_group(backend=f"cuda:{backend}")


def batches(sizes, device="cpu"):
    return [torch.randn(size, WIDTH).to(device).requires_grad_() for size in sizes]


def loss_of(y, aux_loss):
    return y.float().square().sum() / 8 + aux_loss


def backward_in_one_process(model, xs):
    """Backpropagates the mean of the ranks' losses. Returns this rank's output, and its input's gradient."""
    xs = [x.detach().requires_grad_() for x in xs]
    results = [model(x) for x in xs]
    (sum(loss_of(*result) for result in results) / len(xs)).backward()
    return results[dist.get_rank()][0], xs[dist.get_rank()].grad * len(xs)


def whole(tensor):
    if not isinstance(tensor, DTensor):
        return tensor
    if not tensor.is_cuda:
        return tensor.full_tensor()
    local = tensor.to_local()  # ptxsim cannot run the functional collectives behind `full_tensor`
    for axis, placement in reversed(list(enumerate(tensor.placements))):
        if not placement.is_replicate():
            parts = [torch.empty_like(local) for _ in range(tensor.device_mesh.size(axis))]
            dist.all_gather(parts, local, tensor.device_mesh.get_group(axis))
            local = torch.cat(parts, placement.dim)
    return local


def assert_close(actual, expected, name=""):
    """Equal but for the order of fp32 sums."""
    actual = whole(actual)
    scale = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5 * scale, msg=lambda text: f"{name}: {text}")


def assert_same_gradients(model, plain):
    for (name, parameter), expected in zip(model.named_parameters(), plain.parameters(), strict=True):
        owner = model.get_submodule(name.rpartition(".")[0])
        grad = (
            owner.to_expert_order(parameter.grad) if isinstance(owner, mk.parallel.ExpertParallel) else parameter.grad
        )
        assert_close(grad, expected.grad, name)


def assert_same_state(model, plain):
    state, expected = model.state_dict(), plain.state_dict()
    assert list(state) == list(expected)
    for name in expected:
        assert_close(state[name], expected[name], name)


def average_replicated_gradients(model):
    """What DDP would do."""
    for parameter in model.parameters():
        if not isinstance(parameter, DTensor):
            dist.all_reduce(parameter.grad.div_(dist.get_world_size()))


def check_against_one_process(model, plain, xs, call=None):
    """Compares the output and all gradients of `model`, whose replicated parameters nothing averages."""
    x = xs[dist.get_rank()]
    y, aux_loss = (model if call is None else call)(x)
    loss_of(y, aux_loss).backward()
    average_replicated_gradients(model)
    expected, grad_x = backward_in_one_process(plain, xs)
    assert_close(y, expected, "output")
    assert_close(x.grad, grad_x, "x")
    assert_same_gradients(model, plain)


@contextlib.contextmanager
def exchanges():
    """Yields the calls of `all_to_all_single` made inside, as a mock."""
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        yield spy
