"""Makes a gate, transformers' router module, call one of our routers.

The gate stays, with its class, its weight and its hooks, because checkpoints, output recording, PEFT and sharding plans
all know it by those. Our router becomes its child `policy`, and has no parameter of its own.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from moe_kernels.integrations.transformers.batch import take_batch
from moe_kernels.integrations.transformers.experts import NAME
from moe_kernels.routers import Router


def adopt(gate: Any, router: Router, config: Any) -> None:
    has_bias = hasattr(gate, "e_score_correction_bias")
    if has_bias and hasattr(gate, "policy"):
        _publish_bias(gate)
    elif has_bias:
        gate.register_state_dict_pre_hook(_publish_bias)
        gate.register_load_state_dict_pre_hook(_publish_bias)
        gate.register_load_state_dict_post_hook(_take_bias)

    del router.weight
    vars(router)["weight"] = gate.weight
    gate.policy = router.train(gate.training)
    if has_bias:
        _take_bias(gate)

    ids_first = not type(gate).forward(gate, gate.weight[:1].detach())[0].is_floating_point()  # Granite's, in 5.17
    gate.forward = partial(_forward, gate, config, ids_first)


def _forward(gate: Any, config: Any, ids_first: bool, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if config._experts_implementation != NAME:
        raise ValueError(
            f"replace_routers: experts_implementation must stay '{NAME}', since the others cannot skip dropped slots, "
            f"got {config._experts_implementation!r}"
        )
    router, weight = gate.policy, gate.weight
    if router.weight is not weight:  # LoRA, FSDP and loading by assignment all swap it
        vars(router)["weight"] = weight

    batch = take_batch(gate.training)
    if batch is None:
        routing = router(hidden_states)
        weights = routing.weights
    else:
        mask = None if batch.mask is None else batch.mask.to(hidden_states.device)
        routing = router(hidden_states.view(*batch.shape, hidden_states.shape[-1]), mask)
        weights = batch.collect(routing)
    ids: Any = routing.experts
    if not torch.compiler.is_compiling():  # which cannot trace this, so that the experts plan again
        ids.moe_kernels_plan = routing.plan  # the block hands the experts nothing but the ids and the weights
    return (ids, weights, routing.logits) if ids_first else (routing.logits, weights, ids)


# DeepSeek-V3's selection bias lives in the router, which keeps it fp32, and is saved and loaded under the gate's name.


def _take_bias(gate: Any, *_: object) -> None:
    if gate.policy.bias is not None:
        gate.policy.register_buffer("bias", gate.e_score_correction_bias.float(), persistent=False)


def _publish_bias(gate: Any, *_: object) -> None:
    if gate.policy.bias is not None:
        gate.e_score_correction_bias = gate.policy.bias
