import os
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import moe_kernels as mk
from tests.parallel import cases
from tests.parallel.cases import batches, group_on, make_layer, spread
from tests.support import simulator_trace

NEEDS_TWO_GPUS = pytest.mark.skipif("PTXSIM" in os.environ or torch.cuda.device_count() < 2, reason="needs two GPUs")
pytestmark = pytest.mark.parametrize("world", [2])


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=NEEDS_TWO_GPUS)])
@pytest.mark.parametrize("settings", [{}, {"capacity_factor": 1.0}], ids=str)
def test_equals_one_process(world, cuda, settings, backend):
    group = group_on(cuda, backend)
    plain = make_layer(4, k=2, shared=True, **settings).to(cuda)
    layer = spread(plain, group)
    cases.check_against_one_process(layer, plain, batches((9, 4), cuda))
    layer.zero_grad(), plain.zero_grad()
    layer.experts.rebalance([5, 4, 1, 2])
    cases.check_against_one_process(layer, plain, batches((5, 0), cuda))


def local_exchange(received, sent, *splits, exchange=dist.all_to_all_single, **options):
    """Stands in for NCCL, which only queues work. Gloo would copy a CUDA tensor to the host and wait for it."""
    if sent.is_cpu:
        return exchange(received, sent, *splits, **options)
    received.copy_(sent)
    return mock.Mock()


@pytest.mark.skipif("PTXSIM" not in os.environ, reason="needs the simulator's counters")
@pytest.mark.parametrize(
    ("capacity", "max_tokens", "syncs", "operators"), [(3, None, 0, 11), (None, 8, 0, 11), (None, None, 1, 14)]
)
def test_syncs_and_pytorch_operators(world, cuda, capacity, max_tokens, syncs, operators):
    experts = mk.Experts(4, cases.WIDTH, 8, device=cuda)
    layer = mk.parallel.ExpertParallel(experts, group_on(cuda), max_tokens=max_tokens)
    (x,) = batches([8], cuda)
    routing = mk.route(torch.randn(8, 4, device=cuda, requires_grad=True), 2, capacity=capacity)
    with mock.patch.object(dist, "all_to_all_single", local_exchange):
        with simulator_trace() as forward:
            y = layer(x, routing.experts, routing.weights, routing.plan)
        with simulator_trace() as backward:
            y.backward(y.detach())
    forward, backward = (Counter(event["kind"] for event in events) for events in (forward, backward))
    assert (forward["sync"], backward["sync"]) == (syncs, 0)
    stand_in_copies = 3 + syncs
    assert forward["aten"] - stand_in_copies <= operators
