"""The families whose routers can be replaced, and their own routing in our terms."""

from collections.abc import Callable
from typing import Any

from moe_kernels.routers import DeepSeekV3Router, MixtralRouter, Router

OwnRouting = tuple[type[Router], dict[str, Any]]


def _normalize(enabled: bool) -> str:
    return "before_drop" if enabled else "none"


def _always_normalised(gate: Any) -> OwnRouting:
    return MixtralRouter, {"normalize": _normalize(True)}


def _normalised_by_choice(gate: Any) -> OwnRouting:
    return MixtralRouter, {"normalize": _normalize(gate.norm_topk_prob)}


def _deepseek(gate: Any) -> OwnRouting:
    groups = {"expert_groups": gate.num_group, "groups_kept": gate.topk_group, "group_top": 2}
    return DeepSeekV3Router, {
        "normalize": _normalize(gate.norm_topk_prob),
        "scale": gate.routed_scaling_factor,
    } | groups


# By the class of the gate, which is transformers' router module.
OWN_ROUTING: dict[str, Callable[[Any], OwnRouting]] = {
    "MixtralTopKRouter": _always_normalised,
    "GraniteMoeTopKRouter": _always_normalised,
    "Qwen2MoeTopKRouter": _normalised_by_choice,
    "Qwen3MoeTopKRouter": _normalised_by_choice,
    "OlmoeTopKRouter": _normalised_by_choice,
    "DeepseekV3TopkRouter": _deepseek,
}
