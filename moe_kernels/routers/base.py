"""The base of every router: a projection, and settings for `route`."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from moe_kernels.ops.project import project
from moe_kernels.ops.route import Routing, route
from moe_kernels.routers.capacity import CapacityFactor
from moe_kernels.routers.counting import CountInBackward

GroupSize = int | Literal["sequence"] | None


def default_k(published: int, num_experts: int) -> int:
    """A paper's k, or fewer where that would take more than half of the experts."""
    return min(published, num_experts, max(2, num_experts // 2))


class Router(nn.Module):
    """Top-k routing with a balance loss. Every policy is this class with other settings, and perhaps a hook or two.

    Args:
        capacity_factor: an expert has ceil(factor * k * S / E) slots in each group of S tokens. None is dropless.
        eval_capacity_factor: replaces the factor or the fixed capacity in evaluation, where `math.inf` is dropless.
        capacity: a fixed number of slots, in place of a factor.
        min_capacity: the fewest slots that a factor gives.
        capacity_group_size, loss_group_size: a number of tokens, "sequence" for the last axis but one of `x`, or None
            for all tokens.
        jitter: in training, the router's input is multiplied by U(1 - jitter, 1 + jitter).
        batch_invariant: gives a token's logits the same bits alone or in any batch. `MoE` turns it on for experts that
            have it.
        **settings: further keywords of `route`. They are kept in `self.settings`, where they may be changed.
            In evaluation, the ones that draw noise or balance the batch are off.

    Attributes:
        weight: [E, hidden_size].
        bias: the fp32 buffer [E] that steers the choices, or None.
        pending: what `tally` has added up since the last `update_routers`. DDP would overwrite it if it were a buffer.
    """

    bias: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        *,
        k: int | None = None,
        capacity_factor: float | None = None,
        eval_capacity_factor: float | None = None,
        capacity: int | None = None,
        min_capacity: int = 0,
        capacity_group_size: GroupSize = None,
        loss_group_size: GroupSize = None,
        jitter: float = 0.0,
        balance_coef: float = 0.01,
        z_coef: float = 0.0,
        batch_invariant: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        if hidden_size < 1 or num_experts < 1:
            raise ValueError(f"router: hidden_size and num_experts must be positive, got {hidden_size}, {num_experts}")
        if not 0 <= jitter < 1:
            raise ValueError(f"router: jitter must be at least 0 and under 1, got {jitter}")
        for name, size in {"capacity_group_size": capacity_group_size, "loss_group_size": loss_group_size}.items():
            if not (size in (None, "sequence") or (isinstance(size, int) and size > 0)):
                raise ValueError(f"router: {name} must be a positive integer, 'sequence' or None, got {size!r}")
        self.hidden_size, self.num_experts = hidden_size, num_experts
        self.k = default_k(2, num_experts) if k is None else k
        self.capacity_factor, self.eval_capacity_factor = capacity_factor, eval_capacity_factor
        self.capacity, self.min_capacity = capacity, min_capacity
        self.capacity_group_size, self.loss_group_size = capacity_group_size, loss_group_size
        self.jitter, self.balance_coef, self.z_coef = jitter, balance_coef, z_coef
        self.batch_invariant, self.settings = batch_invariant, settings
        self.pending: dict[str, Tensor] = {}
        self.observers: tuple[Callable[[Routing, Tensor | None, int], None], ...] = ()  # see RoutingStats
        # A wrong setting fails here, and not at the first batch.
        route(torch.empty(0, num_experts, device="cpu"), self.k, capacity=self.slots(1), **settings)

        self.weight = nn.Parameter(torch.empty(num_experts, hidden_size, device=device, dtype=dtype))
        self.register_buffer("bias", None)
        Router.reset_parameters(self)

    def reset_parameters(self) -> None:
        """Initialises the weight as `nn.Linear` does, and clears the balancing state."""
        nn.init.uniform_(self.weight, -(self.hidden_size**-0.5), self.hidden_size**-0.5)
        for state in [*self.buffers(), *self.pending.values()]:
            state.zero_()

    def forward(self, x: Tensor, mask: Tensor | None = None, **inputs: Any) -> Routing:
        """Routes `x` [..., hidden_size]. The other arguments are those of the method `route`."""
        return self.route(self.logits(x), mask, **inputs)

    def logits(self, x: Tensor) -> Tensor:
        """fp32 [..., E]."""
        if self.training and self.jitter:  # in fp32: bf16 has only four values within 1% of 1
            x = x * (torch.rand(x.shape, dtype=torch.float32, device=x.device) * (2 * self.jitter) + (1 - self.jitter))
        return project(x, self.weight, self.batch_invariant)

    def route(self, logits: Tensor, mask: Tensor | None = None, **inputs: Any) -> Routing:
        """Routes `logits` [..., E]. The result's tokens are flattened.

        Args:
            mask: [...] or flattened, true or nonzero for real tokens.
            **inputs: keywords of `route` for this call alone, such as `choices` to replay or the `noise` to use.
        """
        shape = logits.shape
        if not shape or shape[-1] != self.num_experts:
            raise ValueError(f"router: logits must have shape [..., {self.num_experts}], got {list(shape)}")
        if len(shape) != 2:
            logits = logits.reshape(-1, self.num_experts)
        if mask is not None:
            if mask.shape != shape[:-1] and mask.shape != logits.shape[:1]:
                raise ValueError(f"router: mask must have the tokens' shape {list(shape[:-1])}, got {list(mask.shape)}")
            mask = mask.reshape(-1).bool()
        sequence = shape[-2] if len(shape) > 1 else 1
        settings = self.settings_for(logits, sequence)
        settings.update(inputs)
        routing = self.finish(route(logits, mask=mask, **settings))

        if self.training and self.pending and routing.weights.requires_grad:
            routing = self._tally_in_backward(routing, self.tally(routing, mask, settings))
        for observe in self.observers:
            observe(routing, mask, sequence)
        return routing

    # The hooks of a policy.

    def settings_for(self, logits: Tensor, sequence: int) -> dict[str, Any]:
        """The keywords of `route` for `logits` [T, E], whose tokens come in runs of `sequence`."""
        settings = {"k": self.k, "bias": self._buffers["bias"], "balance_coef": self.balance_coef, **self.settings}
        settings["z_coef"] = self.z_coef
        settings["loss_group_size"] = _group_size(self.loss_group_size, sequence)
        group_size = settings["capacity_group_size"] = _group_size(self.capacity_group_size, sequence)
        settings["capacity"] = self.slots(logits.shape[0] if group_size is None else group_size)
        if not self.training:
            settings["selection"], settings["keep_threshold"] = "top_k", 0.0
            if settings.get("priority") == "random":
                settings["priority"] = "choice"
        return settings

    def finish(self, routing: Routing) -> Routing:
        """Adds the losses that the kernel does not compute."""
        return routing

    def tally(self, routing: Routing, mask: Tensor | None, settings: dict[str, Any]) -> dict[str, Tensor]:
        """What this batch adds to `pending`, by name. It is added in the backward pass, and only in training."""
        return {"counts": routing.counts}

    def update(self, totals: dict[str, Tensor]) -> None:
        """Takes one balancing step from `pending`, summed over ranks. `update_routers` calls it."""

    # Capacity.

    def slots(self, group_size: int) -> int | None:
        """The capacity for a group of so many tokens, in the current mode. None is dropless."""
        if not self.training and self._eval_value is not None:
            factor = self._eval_factor
        elif self.capacity is not None:
            return self.capacity
        else:
            factor = self._factor
        if factor is None:
            return None
        pools = self.settings.get("expert_groups") if self.settings.get("pool_capacity") else None
        slots = factor.slots(self.k * group_size, pools or self.num_experts)
        return torch.sym_max(slots, self.min_capacity) if self.min_capacity else slots

    @property
    def capacity_factor(self) -> float | None:
        return None if self._factor is None else self._factor.value

    @capacity_factor.setter
    def capacity_factor(self, value: float | None) -> None:
        self._factor = None if value is None else CapacityFactor("capacity_factor", value)

    @property
    def eval_capacity_factor(self) -> float | None:
        return self._eval_value

    @eval_capacity_factor.setter
    def eval_capacity_factor(self, value: float | None) -> None:
        self._eval_value = value
        self._eval_factor = (
            None if value is None or value == math.inf else CapacityFactor("eval_capacity_factor", value)
        )

    # Balancing state.

    def add_pending(self, name: str, *shape: int, dtype: torch.dtype = torch.int64) -> None:
        """Declares one of the totals that `tally` adds to. Without any, neither `tally` nor `update` is called."""
        self.pending[name] = torch.zeros(shape, dtype=dtype, device=self.weight.device)

    def pending_on(self, device: torch.device) -> dict[str, Tensor]:
        """`pending`, moved if need be: FSDP moves only parameters and buffers."""
        for name, total in self.pending.items():
            if total.device != device:
                self.pending[name] = torch.zeros_like(total, device=device) if total.is_meta else total.to(device)
        return self.pending

    def _tally_in_backward(self, routing: Routing, amounts: dict[str, Tensor]) -> Routing:
        weights, aux_loss = routing.weights, routing.aux_loss
        for name, amount in amounts.items():
            weights, aux_loss = CountInBackward.apply(weights, aux_loss, self.pending_on(amount.device)[name], amount)
        return replace(routing, weights=weights, aux_loss=aux_loss)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Router":
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        self._keep_fp32(before)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._keep_fp32(dict(self.named_buffers(recurse=False)))  # assign=True takes the checkpoint's dtype

    def _keep_fp32(self, values: dict[str, Tensor]) -> None:
        """Buffers follow the module's device, but not its dtype: in bf16, 0.75 + 0.001 is 0.75."""
        for name, buffer in self.named_buffers(recurse=False):
            if buffer.dtype != torch.float32:
                self._buffers[name] = values[name].to(buffer.device, torch.float32)
        self.pending_on(self.weight.device)

    def extra_repr(self) -> str:
        names = ["k", "capacity_factor", "eval_capacity_factor", "capacity", "jitter", "balance_coef", "z_coef"]
        shown = {name: getattr(self, name) for name in names if getattr(self, name)} | self.settings
        return f"{self.hidden_size}, {self.num_experts}, " + ", ".join(f"{n}={v!r}" for n, v in shown.items())


def _group_size(size: GroupSize, sequence: int) -> int | None:
    return torch.sym_max(sequence, 1) if isinstance(size, str) else size
