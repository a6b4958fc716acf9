"""The shapes of real models, and random inputs of those shapes."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from moe_kernels.reference.experts import GATED

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
BUSIEST_OVER_MEAN = 3.0  # of a skewed load; real models show 2.3 to 3.5


@dataclass(frozen=True)
class Model:
    name: str
    d: int
    n: int
    num_experts: int
    k: int
    activation: str = "swiglu"
    transposed: bool = False  # the weights' last two axes are swapped in memory
    biased: bool = False


MODELS = {
    model.name: model
    for model in (
        Model("granite", 1024, 512, 32, 8),
        Model("olmoe", 2048, 1024, 64, 8),
        Model("qwen3", 2048, 768, 128, 8),
        Model("mixtral", 4096, 14336, 8, 2),
        Model("deepseek-v3", 7168, 2048, 256, 8),
        Model("gpt-oss", 2880, 2880, 32, 4, "swiglu_oai", transposed=True, biased=True),
        Model("switch", 768, 3072, 8, 1, "relu"),
    )
}


@dataclass(frozen=True)
class Workload:
    """One point of the benchmark. Its tensors are made when first asked for, and are the same for every contender."""

    model: Model
    tokens: int
    dtype_name: str
    load: str  # "even" or "skewed"
    mode: str  # "forward", or "train" for forward and backward
    device: str

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.dtype_name]

    @property
    def slots(self) -> int:
        return self.tokens * self.model.k

    @property
    def training(self) -> bool:
        return self.mode == "train"

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    @cached_property
    def x(self) -> Tensor:
        """Its first feature is 1, through which the router prefers some experts."""
        x = self.random(self.tokens, self.model.d)
        x[:, 0] = 1
        return x.requires_grad_()

    @cached_property
    def router_weight(self) -> nn.Parameter:
        weight = self.random(self.model.num_experts, self.model.d) * self.model.d**-0.5
        weight[:, 0] = _preferences(self.model.num_experts, self.model.k) if self.load == "skewed" else 0
        return nn.Parameter(weight)

    @cached_property
    def logits(self) -> Tensor:
        return (self.x.detach().float() @ self.router_weight.detach().float().T).requires_grad_()

    @cached_property
    def ids(self) -> Tensor:
        return self.logits.detach().topk(self.model.k).indices

    @cached_property
    def weights(self) -> Tensor:
        return self.logits.detach().gather(1, self.ids).softmax(1).requires_grad_()

    @property
    def active_experts(self) -> int:
        return len(self.ids.unique())

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        """The experts' parameters as the model stores them, under the names that `fused_experts` gives them."""
        return _parameters(self.model, self.dtype, self.device)

    def matrices(self) -> dict[str, Any]:
        """The parameters as `fused_experts` takes them."""
        swap = self.model.transposed
        return {name: p.mT if swap and p.dim() == 3 else p for name, p in self.parameters.items()}


@lru_cache(maxsize=1)
def _parameters(model: Model, dtype: torch.dtype, device: str) -> dict[str, nn.Parameter]:
    pre = model.n * (2 if model.activation in GATED else 1)
    shapes: dict[str, tuple[int, ...]] = {"w_up": (pre, model.d), "w_down": (model.d, model.n)}
    if model.biased:
        shapes |= {"b_up": (pre,), "b_down": (model.d,)}
    parameters = {}
    for name, shape in shapes.items():
        bound = (3 / shape[-1]) ** 0.5
        stack = torch.empty(
            model.num_experts, *(shape[::-1] if model.transposed else shape), dtype=dtype, device=device
        )
        parameters[name] = nn.Parameter(stack.uniform_(-bound, bound))
    return parameters


@lru_cache
def _preferences(num_experts: int, k: int) -> Tensor:
    """Offsets to unit-normal logits that give the busiest expert its multiple of the mean, or 90% of the tokens."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(4096, num_experts, generator=generator)
    direction = torch.randn(num_experts, generator=generator)
    wanted = len(logits) * min(BUSIEST_OVER_MEAN * k / num_experts, 0.9)
    strength = 0.0
    for step in (2.0**-i for i in range(-1, 8)):
        if (logits + (strength + step) * direction).topk(k).indices.flatten().bincount().max() <= wanted:
            strength += step
    return strength * direction
