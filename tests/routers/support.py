import json
from pathlib import Path

import numpy as np
import pytest
import torch

from moe_kernels import routers

POLICIES = {name.removesuffix("Router") or "base": getattr(routers, name) for name in routers.__all__}
STATEFUL = ["DeepSeekV3", "GlobalBatch", "HardwareAware", "LossFree", "Quantile", "Skywork"]
TRACES = Path(__file__).parents[1] / "data" / "traces"


def each_policy(names=POLICIES):
    return pytest.mark.parametrize("policy", [POLICIES[name] for name in names], ids=list(names))


def trace(layer):
    """A pretrained model's logits [4, 512, 32], and their recorded statistics. See tests/data/traces/README.md."""
    with np.load(TRACES / "granite_router_logits.npz") as data:
        logits = torch.tensor(data[f"layer_{layer}"])
    return logits, json.loads((TRACES / "index.json").read_text())["layers"][f"layer_{layer}"]


def skewed(*shape):
    """Logits that favour the later experts."""
    return torch.randn(shape) + torch.linspace(0, 2, shape[-1])


def loss_of(routing):
    return routing.weights[:, 0].square().sum() + routing.aux_loss


def train_step(router, logits, **inputs):
    """Routes `logits`, and runs the backward pass that counts them."""
    routing = router.route(logits.detach().to(router.weight.device).requires_grad_(), **inputs)
    loss_of(routing).backward()
    return routing
