"""Reference for `moe_kernels.ops.project`."""

import torch
import torch.nn.functional as F
from torch import Tensor


def project(x: Tensor, weight: Tensor, batch_invariant: bool = False) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return F.linear(x.float(), weight.float())
