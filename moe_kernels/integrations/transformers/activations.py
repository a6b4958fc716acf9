"""Recognises the activation of an experts module, which none of its flags describes, by its code's identity."""

from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import activations

Fused = tuple[str, float | None]  # `activation` and `limit` of `fused_experts`

# By exact class: a subclass may compute anything.
_GATED = {
    activations.SiLUActivation: "swiglu",
    nn.SiLU: "swiglu",
    activations.GELUActivation: "geglu",
    activations.GELUTanh: "geglu_tanh",
    activations.NewGELUActivation: "geglu_tanh",
}
_UNGATED = {
    nn.ReLU: "relu",
    activations.ReLUSquaredActivation: "relu2",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
}


def fused_activation(module: Any) -> Fused | None:
    """The fused activation that equals the module's, or None if none is known to."""
    if not module.has_gate:
        name = _UNGATED.get(type(module.act_fn))
        return None if name is None else (name, None)
    gate = getattr(module._apply_gate, "__func__", None)
    if gate is None or not gate.__module__.startswith("transformers."):
        return None
    describe = _GATES.get(gate.__qualname__)
    return None if describe is None else describe(module)


def _clamped(name: str | None, limit: float | None) -> Fused | None:
    return None if name is None or (limit is not None and limit <= 0) else (name, limit)


def _act_fn(module: Any, limit: float | None = None) -> Fused | None:
    return _clamped(_GATED.get(type(module.act_fn)), limit)


def _fp8(module: Any) -> Fused | None:
    variants = ("gate_softcap", "swiglu_alpha", "limit_after_act")
    return None if any(getattr(module, name, None) for name in variants) else _act_fn(module, module.limit)


_GATES: dict[str, Callable[[Any], Fused | None]] = {
    "_default_apply_gate": _act_fn,
    "DeepseekV4Experts._apply_gate": lambda module: _act_fn(module, module.limit),
    "Glm5NextTextExperts._apply_gate": lambda module: _clamped("swiglu", module.swiglu_limit),
    "HYV4Experts._apply_gate": lambda module: _clamped("swiglu", module.swiglu_limit),
    "GptOssExperts._apply_gate": lambda module: _clamped("swiglu_oai" if module.alpha == 1.702 else None, module.limit),
    "FP8Experts._apply_gate": _fp8,
}
