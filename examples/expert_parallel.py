"""Trains a small MoE model with its experts spread over the ranks, and DDP for the rest.

torchrun --standalone --nproc-per-node 2 examples/expert_parallel.py
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import moe_kernels as mk


class Model(nn.Module):
    """Residual MoE layers, each with more experts than the last."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            mk.MoE(
                mk.routers.DeepSeekV3Router(width, experts, k=2),
                mk.Experts(experts, width, width),
                nn.Linear(width, width),
            )
            for experts in (6, 16)
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        total = x.new_zeros(())
        for layer in self.layers:
            y, aux_loss = layer(x)
            x, total = x + y, total + aux_loss
        return x, total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=512, help="on each rank")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun")
    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    torch.manual_seed(dist.get_rank())  # for the data: the parameters are copied from the first rank

    model = DistributedDataParallel(mk.parallel.parallelize(Model(args.width).to(args.device)))
    optimizer = torch.optim.AdamW(mk.parallel.parameter_groups(model.parameters()), lr=1e-2)
    for step in range(args.steps):
        x = torch.randn(args.tokens, args.width, device=args.device)
        y, aux_loss = model(x)
        loss = F.mse_loss(y, x.roll(1, -1).tanh())
        (loss + aux_loss).backward()
        norm = mk.parallel.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        mk.update_routers(model)
        if dist.get_rank() == 0 and (step % 10 == 0 or step == args.steps - 1):
            print(f"step {step:3}  loss {loss.item():.4f}  gradient norm {norm.item():.3f}")
    dist.barrier()  # gloo aborts if Python exits while its threads still hold the last tensors
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
