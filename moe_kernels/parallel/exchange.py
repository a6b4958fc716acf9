"""A differentiable all-to-all in two halves, so that other work can run between them.

Autograd runs later operations first, so whatever lies between the halves overlaps the backward exchange too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable


def start_exchange(
    tensors: Sequence[Tensor], sent: list[int], received: list[int], group: dist.ProcessGroup
) -> Callable[[], tuple[Tensor, ...]]:
    """Sends rank r the next `sent[r]` rows of each tensor. Returns a function that waits, and gives what came."""
    link = _Link(sent, received, group)
    ticket = _Start.apply(link, *tensors)
    return lambda: _Finish.apply(link, ticket)


class _Link:
    """What the halves share. Buffers in flight stay here, where autograd cannot read them early."""

    def __init__(self, sent: list[int], received: list[int], group: dist.ProcessGroup) -> None:
        self.sent, self.received, self.group = sent, received, group
        self.in_flight: list[tuple[Any, Tensor]] = []

    def start(self, tensors: Sequence[Tensor], *, backward: bool) -> Tensor:
        """Returns an empty tensor, whose only job is to join the halves in the graph."""
        sent, received = (self.received, self.sent) if backward else (self.sent, self.received)
        for tensor in tensors:
            buffer = tensor.new_empty(sum(received), *tensor.shape[1:])
            work = dist.all_to_all_single(buffer, tensor.contiguous(), received, sent, self.group, async_op=True)
            self.in_flight.append((work, buffer))
        return tensors[0].new_empty(0)

    def finish(self) -> tuple[Tensor, ...]:
        in_flight, self.in_flight = self.in_flight, []
        for work, _ in in_flight:
            work.wait()
        return tuple(buffer for _, buffer in in_flight)


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: _Link, *tensors: Tensor) -> Tensor:
        ctx.link = link
        return link.start(tensors, backward=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.link.finish()


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: _Link, ticket: Tensor) -> tuple[Tensor, ...]:
        ctx.link = link
        return link.finish()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.link.start(grads, backward=True)
