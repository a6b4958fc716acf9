"""Two gloo ranks must end each step as one process does on all of their tokens."""

import copy
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import moe_kernels as mk
from moe_kernels import routers


class Routers(nn.Sequential):
    def __init__(self):
        biased = [routers.DeepSeekV3Router, routers.HardwareAwareRouter, routers.QuantileRouter]
        super().__init__(*[policy(8, 8) for policy in biased])
        self.append(routers.SkyworkRouter(8, 8, max_coef=1.0))

    def forward(self, x):
        return sum(routing.weights[:, 0].mean() + routing.aux_loss for routing in (router(x) for router in self))


def check_wrapper(rank, wrap):
    alone = Routers()
    model = copy.deepcopy(alone)
    wrapped, solo = wrap(model), [dist.new_group([each]) for each in range(2)][rank]
    for batch in torch.randn(2, 2, 2, 20, 8) + torch.randn(2, 1, 8):  # [step, micro-batch, rank, token, feature]
        for x in batch:
            ((alone(x[:1]) + alone(x[1:])) / 2).backward()
            wrapped(x[rank, None]).backward()
        alone[1].record_cost(torch.arange(8.0))
        model[1].record_cost(torch.arange(8.0) * (torch.arange(8) // 4 == rank))
        mk.update_routers(alone, solo)
        mk.update_routers(wrapped)
        assert alone[0].bias.any()
        torch.testing.assert_close(list(model.buffers()), list(alone.buffers()))
    model.load_state_dict(model.state_dict())
    for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(getattr(ours.grad, "full_tensor", ours.grad.clone)(), theirs.grad)


def check_global_batch_loss_and_stats(rank):
    router, logits = routers.GlobalBatchRouter(1, 4), torch.randn(2, 2, 16, 4) + torch.randn(2, 1, 4)
    stats = mk.RoutingStats(router)
    for seen in (1, 2):
        own = logits[seen - 1, rank].requires_grad_()
        loss = router.route(own).aux_loss
        loss.backward()
        counts = logits[:seen].topk(2).indices.flatten().bincount(minlength=4)
        torch.testing.assert_close(loss, 0.01 * 4 * (counts / counts.sum()) @ own.softmax(1).mean(0))
    summary = stats.summary(group=dist.group.WORLD)
    assert [summary[f"router/load/{expert}"] for expert in range(4)] == counts.tolist()


def run_rank(rank, store):
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), world_size=2, rank=rank)
    check_wrapper(rank, nn.parallel.DistributedDataParallel)
    check_wrapper(rank, lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (2,))))
    check_global_batch_loss_and_stats(rank)
    dist.destroy_process_group()


def test_ddp_fsdp2_and_the_global_batch(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), nprocs=2)
