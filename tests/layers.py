"""What the tests of the whole layer share."""

import torch
from torch import nn

import moe_kernels as mk
from moe_kernels.reference.experts import activate

D, N, E = 32, 16, 8


def make_layer(policy="DeepSeekV3Router", *, shared_mix=None, experts=None, **settings):
    """The same weights on every call."""
    torch.manual_seed(0)
    shared = shared_mix and nn.Sequential(nn.Linear(D, N), nn.GELU(), nn.Linear(N, D))
    router = getattr(mk.routers, policy)(D, E, **settings)
    return mk.MoE(router, mk.Experts(E, D, N, **experts or {}), shared, shared_mix=shared_mix or "sum")


def probe_like(y):
    return torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(y)


def step(layer, x, *args, call=None, scale=1.0):
    """The results of one forward and backward pass, by name. Gradients accumulate in the layer."""
    x = x.detach().requires_grad_()
    y, aux_loss = (layer if call is None else call)(x, *args)
    (scale * ((y * probe_like(y)).sum() + 10 * aux_loss)).backward()
    gradients = {name: parameter.grad for name, parameter in layer.named_parameters()}
    return {"output": y.detach(), "aux_loss": aux_loss.detach(), "x": x.grad} | gradients


def dense_experts(experts, x, ids, weights):
    """Runs every expert on every token, and then picks."""
    pre = torch.einsum("td,end->etn", x, experts.w_up)
    if experts.b_up is not None:
        pre = pre + experts.b_up[:, None].to(pre.dtype)
    rows = activate(pre, experts.activation, experts.limit) @ experts.w_down.mT
    if experts.b_down is not None:
        rows = rows + experts.b_down[:, None].to(rows.dtype)
    share = (weights[..., None] * (ids[..., None] == torch.arange(experts.num_experts, device=x.device))).sum(1)
    return (share.T[..., None].to(rows.dtype) * rows).sum(0)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
