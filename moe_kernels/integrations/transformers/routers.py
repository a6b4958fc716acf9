"""Puts our routers into a transformers model."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel

from moe_kernels.integrations.transformers.batch import connect
from moe_kernels.integrations.transformers.experts import NAME
from moe_kernels.integrations.transformers.families import OWN_ROUTING
from moe_kernels.integrations.transformers.gate import adopt
from moe_kernels.routers import Router

_STATE_KEY = re.compile(r"(?:^|\.)layers\.(\d+)\..*\.policy\.(\w+)$")


def replace_routers(model: nn.Module, router: Callable[..., Router] | None = None, **settings: Any) -> nn.ModuleList:
    """Routes each MoE layer of a Mixtral, Qwen2-MoE, Qwen3-MoE, OLMoE, Granite or DeepSeek-V3 model by `router`.

    The model keeps its parameters and their names, and its experts run on our kernels. Its attention mask becomes the
    token mask. The sum of the routers' losses is added to `output.loss`, and is `output.router_loss`.

    Args:
        model: changed in place. It may be wrapped by PEFT.
        router: a class of `moe_kernels.routers`, whose loss replaces transformers' own. It is given the model's k, and
            if it is the family's own class, the model's other settings too. Left out, the model routes and computes
            its loss as it did.
        **settings: keywords of the router, which override all of those.

    Returns:
        The routers, in the order of their layers.
    """
    inner: Any = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    layers = [] if inner is None else getattr(inner.base_model, "layers", [])
    gates = {layer: module for layer in layers for module in layer.modules() if _family(module)}
    if inner is None or not gates:
        raise ValueError(
            "replace_routers: model must be a Mixtral, Qwen2-MoE, Qwen3-MoE, OLMoE, Granite MoE or DeepSeek-V3 model "
            f"with an MoE layer, got {type(inner or model).__name__}"
        )
    if isinstance(router, nn.Module) or not (router is None or callable(router)):
        raise TypeError(f"replace_routers: router must be a class, such as routers.SwitchRouter, got {router!r}")
    routers = [_build(gate, router, settings) for gate in gates.values()]  # fails before any change

    inner.set_experts_implementation(NAME)
    if not any(hasattr(gate, "policy") for gate in gates.values()):
        connect(inner, list(gates))
    for gate, built in zip(gates.values(), routers, strict=True):
        adopt(gate, built, inner.config)
    if hasattr(inner, "router_aux_loss_coef"):
        keeps_own_loss = router is None and "balance_coef" not in settings
        inner.router_aux_loss_coef = inner.config.router_aux_loss_coef if keeps_own_loss else 0.0
    return nn.ModuleList(routers)


def load_balancing_state(model: nn.Module, directory: str | Path) -> None:
    """Loads the routers' biases and adaptive coefficients, which `save_pretrained` writes and `from_pretrained` skips.

    Call `replace_routers` first, as it was called on the model that was saved.
    """
    wanted = {match.groups(): state for key, state in model.state_dict().items() if (match := _STATE_KEY.search(key))}
    files = sorted(Path(directory).glob("model*.safetensors"))
    if not files:
        raise FileNotFoundError(f"load_balancing_state: directory must hold a model's safetensors, got {directory}")
    saved: dict[tuple[str, ...], Tensor] = {}
    for path in files:
        with safe_open(path, "pt") as file:
            keys = file.keys()
            saved |= {match.groups(): file.get_tensor(key) for key in keys if (match := _STATE_KEY.search(key))}
    if saved.keys() != wanted.keys():
        raise ValueError(
            f"load_balancing_state: directory must hold the state of the model's routers, by (layer, name) "
            f"{sorted(wanted)}, got {sorted(saved)}. Call replace_routers first, with the policy that was saved."
        )
    for key, state in wanted.items():
        state.copy_(saved[key])


def _family(module: nn.Module) -> str | None:
    """Looks at base classes too, since parametrisation and FSDP give a module a subclass."""
    return next((base.__name__ for base in type(module).__mro__ if base.__name__ in OWN_ROUTING), None)


def _build(gate: Any, router: Callable[..., Router] | None, settings: dict[str, Any]) -> Router:
    own_router, own_settings = OWN_ROUTING[str(_family(gate))](gate)
    defaults = {"k": gate.top_k, "device": gate.weight.device}
    if router is None:
        router, defaults = own_router, defaults | {"balance_coef": 0.0, "route_masked": not settings}
    if router is own_router:
        defaults |= own_settings
    num_experts, hidden_size = gate.weight.shape
    return router(hidden_size, num_experts, **defaults | settings)
