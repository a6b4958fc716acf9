"""A model under each kind of data parallelism, trained beside a copy in one process."""

from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import moe_kernels as mk
from moe_kernels.parallel import ExpertParallel, clip_grad_norm_, parallelize, parameter_groups
from tests.parallel import cases
from tests.parallel.cases import Stack, batches, make_layer


def pyramid(**settings):
    """On 4 ranks, degrees 4, 2 and 1. The last layer's odd width cannot be split between its replicas."""
    settings["router"] = mk.routers.LossFreeRouter
    layers = (
        make_layer(8, shared=True, **settings),
        make_layer(6, **settings),
        make_layer(3, 2, expert_size=5, **settings),
    )
    return Stack(*layers)


def with_ddp(model):
    return DistributedDataParallel(model)


def with_fsdp(model, **options):
    mk.parallel.prepare_fsdp(model, **options)
    for layer in model.layers:
        fully_shard(layer, **options)
    return fully_shard(model, **options)


def by_hand(model):
    """Each layer on a process group of two ranks, which knows nothing of the other groups."""
    group, _ = dist.new_subgroups(2)
    for layer in model.layers[:2]:
        layer.experts = ExpertParallel(layer.experts, group)
    return model


def by_hand_with_ddp(model):
    mk.parallel.prepare_ddp(by_hand(model))
    return with_ddp(model)


SET_UPS = {
    "ddp": with_ddp,
    "fsdp": with_fsdp,
    "ep+ddp": lambda model: with_ddp(parallelize(model)),
    "ep+fsdp": lambda model: with_fsdp(parallelize(model)),
    "groups+ddp": by_hand_with_ddp,
    "groups+fsdp": lambda model: with_fsdp(by_hand(model)),
}


def train_beside_one_process(model, plain, optimizer, plain_optimizer, steps=1):
    """Each step has two micro-batches, with an empty rank in the second, and clips."""
    world, inner = dist.get_world_size(), getattr(model, "module", model)
    for _ in range(steps):
        for sizes in ((8, 5, 3, 9), (4, 0, 6, 2)):
            xs = batches(sizes[:world])
            y, aux_loss = model(xs[dist.get_rank()])
            cases.loss_of(y, aux_loss).backward()
            cases.assert_close(y, cases.backward_in_one_process(plain, xs)[0], "output")
        cases.assert_same_gradients(inner, plain)
        norm = clip_grad_norm_(model.parameters(), 0.5)
        cases.assert_close(norm, nn.utils.clip_grad_norm_(plain.parameters(), 0.5), "norm")
        assert norm > 0.5
        for each in (optimizer, plain_optimizer):
            each.step(), each.zero_grad()
        mk.update_routers(model)
        update_alone(plain)
        cases.assert_same_state(inner, plain)


def update_alone(plain):
    with mock.patch.object(dist, "is_initialized", return_value=False):
        mk.update_routers(plain)


def sgd(model):
    return torch.optim.SGD(parameter_groups(model.parameters()), lr=0.5, momentum=0.9, foreach=True)
