"""The histogram from which quantile balancing reads its next bias."""

import torch
from torch import Tensor

from moe_kernels.ops.library import fake, kernel, operator
from moe_kernels.reference import route as reference

_margin_histogram = kernel("margin_histogram")


@operator("margin_histogram", reference.margin_histogram)
def margin_histogram(
    logits: Tensor,
    bias: Tensor,
    choices: Tensor,
    mask: Tensor | None = None,
    bins: int = 1000,
    score: str = "sigmoid",
    logit_std: float = 0.0,
) -> Tensor:
    """Counts, for each expert, the biases at which it would just enter each real token's `choices` [T, k].

    That is the best score + bias among the experts not chosen, less the expert's own score. Returns int32 [E, bins],
    whose bins divide [bias.min() - 1, bias.max() + 1].
    """
    return _margin_histogram(logits.detach(), bias.detach(), choices, mask, bins, score, logit_std)


@fake("margin_histogram")
def _(logits: Tensor, bias: Tensor, choices: Tensor, mask: Tensor | None, bins: int, *_: object) -> Tensor:
    return logits.new_empty((logits.shape[1], bins), dtype=torch.int32)
