"""Reference for `moe_kernels.ops.tally`."""

import torch
from torch import Tensor


def tally(
    totals: Tensor, choices: Tensor, experts: Tensor, mask: Tensor | None, num_experts: int, sequence: int, parts: int
) -> None:
    position = torch.arange(len(choices), device=choices.device) % sequence
    real = position >= 0 if mask is None else mask
    offered = real[:, None] & (choices >= 0) & (choices < num_experts)
    kept = offered & (experts >= 0) & (experts < num_experts)
    first = choices.where(offered & (offered.cumsum(1) == 1), -1).amax(1)
    pairs = (position > 0) & (first >= 0) & (first.roll(1) >= 0)
    scalars = [real, real & ~kept.any(1), kept & (experts != choices), pairs, pairs & (first == first.roll(1))]
    part = (position * parts // sequence)[:, None].expand_as(choices)
    totals += torch.cat(
        [
            torch.stack([flags.sum() for flags in scalars]),
            choices[offered].bincount(minlength=num_experts),
            part[offered].bincount(minlength=parts),
            part[offered & ~kept].bincount(minlength=parts),
        ]
    )
