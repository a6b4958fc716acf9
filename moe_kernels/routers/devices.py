"""What the policies that know of devices share. A device is one of the expert groups of `route`."""

import math

from torch import Tensor

from moe_kernels.ops.route import Routing


def default_devices(num_experts: int) -> int:
    """Eight, or as many as divide the experts."""
    return math.gcd(num_experts, 8)


def device_limit(num_experts: int, k: int, published: int, devices: int | None) -> dict[str, int]:
    """Keeps a token on the `published` number of devices, or on as many as k experts need."""
    devices = 1 if devices is None else devices
    return {"expert_groups": devices, "groups_kept": min(devices, max(published, -(-k * devices // num_experts)))}


def device_losses(routing: Routing, device_coef: float, communication_coef: float, groups_kept: int | None) -> Tensor:
    """DeepSeek-V2's device and communication losses, with their coefficients.

    Each weighs a device's share of the scores: the first by its experts' mean relative load, and the second by the
    tokens that it receives, relative to `groups_kept` devices a token spread evenly.
    """
    devices = routing.visits.shape[1]
    load = routing.relative_load.unflatten(1, (devices, -1)).mean(2)
    cost = device_coef * load + communication_coef * devices / (groups_kept or devices) * routing.visits
    return routing.mean_over_groups(cost * routing.mean_scores.unflatten(1, (devices, -1)).sum(2))
