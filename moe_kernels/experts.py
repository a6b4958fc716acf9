"""The parameters of a layer's experts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from moe_kernels.fp8 import quantize_fp8
from moe_kernels.ops.experts import fused_experts
from moe_kernels.ops.limits import check_stack
from moe_kernels.ops.plan import Plan
from moe_kernels.reference.experts import GATED, UNGATED

_MATRICES = ("w_up", "w_down")


def _is_fp8(weight: Tensor) -> bool:
    return weight.dtype == torch.float8_e4m3fn


class Experts(nn.Module):
    """`num_experts` MLPs from `hidden_size` to `expert_size` and back, stacked as `fused_experts` takes them.

    `activation`, `limit` and `batch_invariant` are those of `fused_experts`. Each matrix is initialised as
    `nn.Linear`'s is, and the biases to zero.
    """

    w_up: Tensor
    w_down: Tensor
    b_up: nn.Parameter | None
    b_down: nn.Parameter | None
    w_up_scale: Tensor | None
    w_down_scale: Tensor | None

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        expert_size: int,
        *,
        activation: str = "swiglu",
        bias: bool = False,
        limit: float | None = None,
        batch_invariant: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, size in (("num_experts", num_experts), ("hidden_size", hidden_size), ("expert_size", expert_size)):
            if size < 1:
                raise ValueError(f"Experts: {name} must be positive, got {size}")
        if activation not in GATED and activation not in UNGATED:
            raise ValueError(f"Experts: activation must be one of {', '.join(GATED | UNGATED)}, got {activation!r}")
        if limit is not None and not (activation in GATED and limit > 0):
            raise ValueError(f"Experts: limit must be positive, with a gated activation, got {limit}, {activation!r}")
        self.num_experts, self.hidden_size, self.expert_size = num_experts, hidden_size, expert_size
        self.activation, self.limit, self.batch_invariant = activation, limit, batch_invariant

        def stack(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(num_experts, *shape, device=device, dtype=dtype))

        pre_size = 2 * expert_size if activation in GATED else expert_size
        check_stack("Experts", (num_experts, pre_size, hidden_size))
        self.w_up, self.w_down = stack(pre_size, hidden_size), stack(hidden_size, expert_size)
        self.register_parameter("b_up", stack(pre_size) if bias else None)
        self.register_parameter("b_down", stack(hidden_size) if bias else None)
        self.register_buffer("w_up_scale", None)
        self.register_buffer("w_down_scale", None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if _is_fp8(self.w_up):
            raise RuntimeError("Experts: float8 weights cannot be initialised; load them, or initialise and quantise")
        for weight in (self.w_up, self.w_down):
            bound = weight.shape[-1] ** -0.5
            nn.init.uniform_(weight, -bound, bound)
        for bias in (self.b_up, self.b_down):
            if bias is not None:
                nn.init.zeros_(bias)

    def forward(self, x: Tensor, experts: Tensor, weights: Tensor, plan: Plan | None = None) -> Tensor:
        """Takes `x` [T, d] and the ids and weights [T, k] of a `Routing`, with its plan if there is one."""
        return fused_experts(
            x,
            experts,
            weights,
            self.w_up,
            self.w_down,
            activation=self.activation,
            b_up=self.b_up,
            b_down=self.b_down,
            plan=plan,
            batch_invariant=self.batch_invariant,
            limit=self.limit,
            w_up_scale=self._buffers.get("w_up_scale"),  # an attribute would cost a microsecond
            w_down_scale=self._buffers.get("w_down_scale"),
        )

    def quantize_fp8_(self) -> "Experts":
        """Replaces both matrices by float8 buffers and their scales, for inference. See `quantize_fp8`.

        They keep their dtypes through `.to(dtype)`. Loading such a state into other `Experts` makes those float8 too.
        """
        if hasattr(self.w_up, "device_mesh"):  # a DTensor, whose module is slow to import
            raise ValueError("Experts: float8 needs whole experts, got sharded ones")
        if self.hidden_size % 16 or self.expert_size % 16:
            raise ValueError(
                "Experts: float8 needs a hidden_size and an expert_size that are multiples of 16, "
                f"got {self.hidden_size} and {self.expert_size}"
            )
        if not _is_fp8(self.w_up):
            for name, (values, scales) in [(name, quantize_fp8(getattr(self, name))) for name in _MATRICES]:
                delattr(self, name)
                self.register_buffer(name, values)
                self.register_buffer(f"{name}_scale", scales)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Experts":
        """Shows the float8 weights and their scales to `fn` as bytes, which it moves but does not cast."""
        dtypes = {name: buffer.dtype for name, buffer in self.named_buffers(recurse=False)}
        try:
            for name in dtypes:
                self._buffers[name] = getattr(self, name).view(torch.uint8)
            return super()._apply(fn, recurse)
        finally:
            for name, dtype in dtypes.items():
                self._buffers[name] = getattr(self, name).view(dtype)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Copying between float8 and another dtype would silently gain or lose the scales."""
        saved = {name: state_dict[prefix + name] for name in _MATRICES if prefix + name in state_dict}
        has_fp8 = any(map(_is_fp8, saved.values()))
        for name, matrix in saved.items():
            if (has_fp8 or _is_fp8(self.w_up)) and not _is_fp8(matrix):
                raise ValueError(f"Experts: {prefix}{name} must be float8, got {matrix.dtype}; load, then quantise")
            if has_fp8 and f"{prefix}{name}_scale" not in state_dict:
                raise ValueError(f"Experts: {prefix}{name} is float8, so the state must have {prefix}{name}_scale")
        if has_fp8 and all(matrix.shape == getattr(self, name).shape for name, matrix in saved.items()):
            self.quantize_fp8_()  # torch reports any other shape
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        sizes = f"{self.num_experts}, {self.hidden_size}, {self.expert_size}"
        storage = ", float8" if _is_fp8(self.w_up) else ""
        return f"{sizes}, activation={self.activation!r}, bias={self.b_up is not None}{storage}"
