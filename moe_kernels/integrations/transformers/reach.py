"""Refuses the models whose experts do not use transformers' registry. They accept any name in it, and ignore it."""

import functools

from torch import nn
from transformers import PreTrainedModel

from moe_kernels.integrations.transformers.experts import NAME


def refuse_unreached_models() -> None:
    """Adds the check to the end of a model's construction, and to `set_experts_implementation`.

    The registry has no hook for this, so two methods of `PreTrainedModel` are wrapped. Other names pass through.
    """
    post_init, validate = PreTrainedModel.post_init, PreTrainedModel.get_correct_experts_implementation

    @functools.wraps(post_init)
    def checked_post_init(self: PreTrainedModel) -> None:
        if self.config._experts_implementation == NAME:
            _require_reach(self)
        post_init(self)

    @functools.wraps(validate)
    def checked_validate(self: PreTrainedModel, requested_experts: str | None) -> str:
        if requested_experts == NAME:
            _require_reach(self)
        return validate(self, requested_experts)

    PreTrainedModel.post_init = checked_post_init  # type: ignore[method-assign]
    PreTrainedModel.get_correct_experts_implementation = checked_validate  # type: ignore[method-assign]


def _require_reach(model: nn.Module) -> None:
    """A model with no experts passes: the vision tower of a multimodal model is given the name too."""
    if any(hasattr(module, "is_concatenated") for module in model.modules()):  # set by `use_experts_implementation`
        return
    for path, module in model.named_modules():
        if path.endswith(".experts") or type(module).__name__.endswith(("Experts", "MoE")):
            raise ValueError(
                f"experts_implementation='{NAME}' cannot serve {type(model).__name__}: its {type(module).__name__} "
                "does not use transformers' experts interface, so the setting would have no effect. Leave it out, or "
                "call moe_kernels.fused_experts from the model's code."
            )
