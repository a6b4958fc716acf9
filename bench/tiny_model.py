"""The language model of `bench.policies`: a small transformer over bytes, whose MLPs are MoE layers."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import moe_kernels as mk

LAYERS, WIDTH, HEADS, NUM_EXPERTS, EXPERT_SIZE, SEQUENCE = 2, 64, 2, 16, 64, 64


class Block(nn.Module):
    def __init__(self, router: mk.routers.Router) -> None:
        super().__init__()
        self.attention_norm, self.moe_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.moe = mk.MoE(router, mk.Experts(NUM_EXPERTS, WIDTH, EXPERT_SIZE))

    def forward(self, x: Tensor, attention_bias: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, attention_bias).transpose(1, 2).flatten(2))
        y, aux_loss = self.moe(self.moe_norm(x))
        return x + y, aux_loss


class TinyModel(nn.Module):
    """Positions enter as a penalty on distance (ALiBi), which a short run need not learn."""

    attention_bias: Tensor

    def __init__(self, make_router: Callable[[], mk.routers.Router]) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.blocks = nn.ModuleList(Block(make_router()) for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))
        distance = torch.arange(SEQUENCE)[:, None] - torch.arange(SEQUENCE)
        slopes = 0.25 ** torch.arange(HEADS).view(1, -1, 1, 1)
        self.register_buffer("attention_bias", (-slopes * distance).where(distance >= 0, -torch.inf))

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The next byte's logits for `tokens` [batch, SEQUENCE], and the routers' summed loss."""
        x, aux_losses = self.embedding(tokens), []
        for block in self.blocks:
            x, aux_loss = block(x, self.attention_bias)
            aux_losses.append(aux_loss)
        return self.head(x), torch.stack(aux_losses).sum()
