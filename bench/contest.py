"""What a benchmark is: several ways to compute one thing from the same inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .workload import Workload

Call = Callable[[], Any]  # returns a tensor, or a tuple of them
Builder = Callable[[], Call]  # imports and prepares outside the timing, and may fail


@dataclass(frozen=True)
class OtherForm:
    """A call whose outputs have another layout than ours. `convert` is not timed, and gradients are not compared."""

    call: Call
    convert: Callable[..., Any]

    def __call__(self) -> Any:
        return self.call()


@dataclass
class Contest:
    """
    Attributes:
        ours: by interface. The first stands for us in the ratios.
        peers: the first is plain PyTorch, against which every other result is checked.
        leaves: what training differentiates.
        flops, moved_bytes: the least that the task needs, in the workload's mode.
        yardsticks: the same amount of easier work, so neither checked nor a peer.
        tiled: makes our call with a forced tile.
        host_only: times runs of warm, eager calls.
    """

    ours: dict[str, Builder]
    peers: dict[str, Builder]
    leaves: Sequence[Tensor] = ()
    flops: float = 0
    moved_bytes: float = 0
    yardsticks: dict[str, Builder] = field(default_factory=dict)
    tiled: Callable[[str], Call] | None = None
    host_only: bool = False


@dataclass(frozen=True)
class Benchmark:
    name: str
    contest: Callable[[Workload], Contest]
    cpu_tokens: tuple[int, ...] = (4096,)  # the defaults
    cuda_tokens: tuple[int, ...] = (16384,)
    trains: bool = True


def ready(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Builder:
    """The builder of a call that needs no preparing."""
    return lambda: lambda: function(*args, **kwargs)


def plain_and_compiled(name: str, function: Callable[..., Any], *args: Any) -> dict[str, Builder]:
    def compiled() -> Call:
        torch.compiler.reset()
        return ready(torch.compile(function, dynamic=False), *args)()

    return {name: ready(function, *args), f"{name}, compiled": compiled}
