"""transformers' experts modules, holding the workload's parameters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..workload import Workload


def experts(work: Workload, implementation: str) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    from transformers import GptOssConfig, NemotronHConfig, Qwen3MoeConfig
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
    from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHExperts
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    import moe_kernels.integrations.transformers  # noqa: F401

    model = work.model
    d, n, count = model.d, model.n, model.num_experts
    module: Any
    with torch.device("meta"):
        if model.activation == "swiglu_oai":
            module = GptOssExperts(GptOssConfig(hidden_size=d, intermediate_size=n, num_local_experts=count))
        elif model.activation == "relu":
            sizes: dict[str, Any] = {"hidden_size": d, "moe_intermediate_size": n, "n_routed_experts": count}
            module = NemotronHExperts(NemotronHConfig(**sizes, mlp_hidden_act="relu"))
        else:
            module = Qwen3MoeExperts(Qwen3MoeConfig(hidden_size=d, moe_intermediate_size=n, num_experts=count))
    up = "gate_up_proj" if module.has_gate else "up_proj"
    names = {"w_up": up, "b_up": f"{up}_bias", "w_down": "down_proj", "b_down": "down_proj_bias"}
    for name, parameter in work.parameters.items():
        setattr(module, names[name], parameter)
    module.config._experts_implementation = implementation
    return module
