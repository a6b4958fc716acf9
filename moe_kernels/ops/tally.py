"""The counts behind the routing statistics."""

from torch import Tensor

from moe_kernels.ops.library import fake, kernel
from moe_kernels.reference import tally as reference

_tally = kernel("tally")

SCALARS = ("tokens", "unrouted", "rerouted", "pairs", "repeats")


def tally(
    totals: Tensor, choices: Tensor, experts: Tensor, mask: Tensor | None, num_experts: int, sequence: int, parts: int
) -> None:
    """Adds a batch's real tokens, which come in runs of `sequence`, to the int64 `totals`.

    Those are the `SCALARS`, each expert's choices, the slots offered in each of the `parts` of a sequence, and the
    slots dropped in each.
    """
    add = _tally if totals.is_cuda or totals.is_cpu else reference.tally
    add(totals, choices, experts, mask, num_experts, sequence, parts)


@fake("tally")
def _(*_: object) -> None:
    return None
