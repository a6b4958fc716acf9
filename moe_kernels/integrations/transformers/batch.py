"""Carries the token mask down to the routers, and their losses up to the model's.

A block gives its gate nothing but tokens. Keyword arguments, though, travel from the model to each layer's attention,
and checkpointing replays a layer with the ones that it had. So each call of the model sends a `Batch` that way, and the
attention leaves it for the gate that runs next. Nothing is kept on a module, so calls may interleave freely.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from moe_kernels.ops.route import Routing

_BATCH, _LOSS_OUT = "moe_kernels_batch", "moe_kernels_loss_out"
_IGNORED_LABEL = -100
_handover = threading.local()


class Batch:
    """One call of a model."""

    def __init__(self, shape: torch.Size, attention_mask: object) -> None:
        self.shape = shape
        self.mask = None
        if isinstance(attention_mask, Tensor) and attention_mask.dim() == 2:
            self.mask = attention_mask[:, -shape[1] :].bool()  # earlier columns are those of cached tokens
        self.losses: list[Tensor] | None = []  # None once the forward pass is over
        self.loss_gradient: Tensor | None = None

    def collect(self, routing: Routing) -> Tensor:
        """Takes a layer's loss, and returns the weights to use."""
        if self.losses is None:
            return _GiveLossGradient.apply(routing.weights, routing.aux_loss, self)
        self.losses.append(routing.aux_loss)
        return routing.weights

    def finish(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the last hidden states to use, and the sum of the layers' losses."""
        losses, self.losses = self.losses or [], None
        total = torch.stack([loss.to(hidden.device) for loss in losses]).sum()
        if hidden.requires_grad and not all(loss.requires_grad for loss in losses):
            return _NoteLossGradient.apply(hidden, total, self)
        return hidden, total


# Reentrant checkpointing runs a layer with no graph, so no gradient can reach its loss by the sum. The sum's gradient
# is noted, before that of any layer is due, and is given to the loss that the layer's second run computes.


class _NoteLossGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, total: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        ctx.batch = batch
        return hidden.view_as(hidden), total.clone()

    @staticmethod
    def backward(ctx: Any, grad_hidden: Tensor, grad_total: Tensor) -> tuple[Tensor | None, ...]:
        ctx.batch.loss_gradient = grad_total
        return grad_hidden, grad_total, None


class _GiveLossGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, loss: Tensor, batch: Batch) -> Tensor:
        ctx.batch = batch
        return weights.view_as(weights)

    @staticmethod
    def backward(ctx: Any, grad_weights: Tensor) -> tuple[Tensor | None, ...]:
        gradient = ctx.batch.loss_gradient
        return grad_weights, None if gradient is None else gradient.to(grad_weights.device), None


def take_batch(training: bool) -> Batch | None:
    """The batch of the layer that is running, or None if a block is run alone, for inference."""
    batch, _handover.batch = getattr(_handover, "batch", None), None
    if batch is None and training and torch.is_grad_enabled():
        raise RuntimeError(
            "replace_routers: an MoE block was trained apart from its model, which would lose its mask and its loss. "
            "Call the whole model, and checkpoint whole decoder layers, as transformers does."
        )
    return batch


def connect(model: Any, routed_layers: list[nn.Module]) -> None:
    """Wraps `forward`, where a hook would not do: PEFT calls that method directly."""
    for layer in model.base_model.layers:
        hook = _hand_over if layer in routed_layers else _discard
        layer.self_attn.register_forward_pre_hook(hook, with_kwargs=True)
    _wrap_forward(model.base_model, _base_forward)
    if model.base_model is not model:
        _wrap_forward(model, _head_forward)


def _wrap_forward(model: Any, wrapper: Callable[..., Any]) -> None:
    # A partial, unlike a closure, follows a deep copy. `generate` and `Trainer` read the signature of `__wrapped__`.
    wrapped: Any = functools.partial(wrapper, model, model.forward)
    wrapped.__wrapped__ = model.forward
    model.forward = wrapped


def _discard(attention: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    return args, {name: value for name, value in kwargs.items() if name != _BATCH}


def _hand_over(attention: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    _handover.batch = kwargs.get(_BATCH)
    return _discard(attention, args, kwargs)


def _base_forward(
    model: PreTrainedModel,
    forward: Callable[..., Any],
    input_ids: Tensor | None = None,
    attention_mask: object = None,
    *args: Any,
    **kwargs: Any,
) -> ModelOutput | tuple:
    tokens = kwargs.get("inputs_embeds") if input_ids is None else input_ids
    if tokens is None:
        raise ValueError(f"{type(model).__name__}: input_ids, or inputs_embeds by keyword, must be given")
    as_dict, loss_out = _wants_dict(model, kwargs), kwargs.pop(_LOSS_OUT, [])
    batch = kwargs[_BATCH] = Batch(tokens.shape[:2], attention_mask)
    output = forward(input_ids, attention_mask, *args, return_dict=True, **kwargs)
    output.last_hidden_state, loss = batch.finish(output.last_hidden_state)
    output.router_loss = loss
    loss_out.append(loss)
    return output if as_dict else output.to_tuple()


def _head_forward(
    model: PreTrainedModel, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> ModelOutput | tuple:
    as_dict = _wants_dict(model, kwargs)
    loss_out: list[Tensor] = []
    output = forward(*args, return_dict=True, **kwargs, **{_LOSS_OUT: loss_out})
    (loss,) = loss_out
    output.router_loss = loss
    if output.loss is not None:
        output.loss = output.loss + _share_of_step(model, loss.to(output.loss.device), kwargs)
    return output if as_dict else output.to_tuple()


def _wants_dict(model: PreTrainedModel, kwargs: dict[str, Any]) -> bool:
    asked = kwargs.pop("return_dict", None)
    return bool(model.config.return_dict if asked is None else asked)


def _share_of_step(model: PreTrainedModel, loss: Tensor, kwargs: dict[str, Any]) -> Tensor:
    """`Trainer` accumulates by giving each micro-batch the whole step's count of labels, and divides no further."""
    step_labels, labels = kwargs.get("num_items_in_batch"), kwargs.get("shift_labels")
    if step_labels is None:
        return loss
    if labels is None:
        labels = kwargs["labels"][..., 1:] if model.can_generate() else kwargs["labels"]
    return loss * (labels != _IGNORED_LABEL).sum().to(loss.device) / torch.as_tensor(step_labels, device=loss.device)
