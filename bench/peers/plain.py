"""Plain PyTorch, written as a careful user would for speed."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_kernels.reference.experts import activate


def plan(ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    """The slots in expert order, and each expert's count. On CUDA `bincount` would wait for the host."""
    flat = ids.flatten()
    counts = torch.histc(flat, num_experts, 0, num_experts) if ids.is_cuda else flat.bincount(minlength=num_experts)
    return flat.argsort(stable=True), counts


def gate(logits: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    scores = logits.softmax(1)
    weights, ids = scores.topk(k)
    return scores, weights / weights.sum(1, keepdim=True) if k > 1 else weights, ids


def route(logits: Tensor, k: int, losses: bool, capacity: int | None) -> tuple[Tensor, ...]:
    """The weights, the two losses if asked, and the order. Under a capacity an expert keeps its largest weights."""
    tokens, num_experts = logits.shape
    scores, weights, ids = gate(logits, k)
    order, counts = plan(ids, num_experts)
    if capacity is not None:
        dense = torch.zeros_like(scores).scatter(1, ids, weights.detach())
        smallest_kept = dense.topk(min(capacity, tokens), dim=0).values[-1]
        kept = weights >= smallest_kept[ids]
        weights, order = weights * kept, ids.where(kept, num_experts).flatten().argsort(stable=True)
    if not losses:
        return weights, order
    balance_loss = (counts * scores.mean(0)).sum() * (num_experts / (tokens * k))
    return weights, balance_loss, logits.logsumexp(1).square().mean(), order


def permute(x: Tensor, token_of_row: Tensor) -> Tensor:
    return x.index_select(0, token_of_row)


def unpermute(rows: Tensor, row_of_slot: Tensor, weights: Tensor) -> Tensor:
    gathered = rows.index_select(0, row_of_slot.flatten()).unflatten(0, row_of_slot.shape)
    return (gathered * weights.to(rows.dtype)[..., None]).sum(1)


def capacity_scatter(x: Tensor, token_of_place: Tensor) -> Tensor:
    """An unused place holds the index past the last token."""
    return permute(F.pad(x, (0, 0, 0, 1)), token_of_place.flatten()).unflatten(0, token_of_place.shape)


def capacity_gather(buf: Tensor, place_of_slot: Tensor, weights: Tensor) -> Tensor:
    return unpermute(buf.flatten(0, 1), place_of_slot.clamp(min=0), weights * (place_of_slot >= 0))


def loop_gemm(rows: Tensor, w: Tensor, counts: list[int], bias: Tensor | None = None) -> Tensor:
    """One `unbind` has one gradient, where indexing would make a whole stack's for each expert."""
    biases = [None] * len(w) if bias is None else bias.unbind()
    groups = zip(rows.split(counts), w.unbind(), biases, strict=True)
    return torch.cat([F.linear(group, matrix, b) for group, matrix, b in groups if len(group)])


def grouped_mm(rows: Tensor, w: Tensor, counts: Tensor, bias: Tensor | None = None) -> Tensor:
    out = F.grouped_mm(rows, w.mT, offs=counts.cumsum(0, dtype=torch.int32))
    return out if bias is None else out + bias.repeat_interleave(counts, 0, output_size=len(rows))


def experts(
    x: Tensor, ids: Tensor, weights: Tensor, matrices: dict[str, Tensor], activation: str, loop: bool
) -> Tensor:
    order, counts = plan(ids, len(matrices["w_up"]))
    sizes = counts.tolist() if loop else []

    def gemm(rows: Tensor, name: str) -> Tensor:
        w, bias = matrices[f"w_{name}"], matrices.get(f"b_{name}")
        return loop_gemm(rows, w, sizes, bias) if loop else grouped_mm(rows, w, counts, bias)

    rows = gemm(activate(gemm(permute(x, order // ids.shape[1]), "up"), activation), "down")
    row_of_slot = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    return unpermute(rows, row_of_slot.view_as(ids), weights)
