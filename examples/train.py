"""Trains a small byte-level MoE language model, and prints how well its experts are balanced.

python examples/train.py --router SwitchRouter
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import moe_kernels as mk


class Block(nn.Module):
    def __init__(self, width: int, num_experts: int, router: type[mk.routers.Router]) -> None:
        super().__init__()
        self.attention_norm, self.moe_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.attention = nn.MultiheadAttention(width, 4, batch_first=True)
        self.moe = mk.MoE(router(width, num_experts), mk.Experts(num_experts, width, width))

    def forward(self, x: Tensor, causal: Tensor) -> tuple[Tensor, Tensor]:
        h = self.attention_norm(x)
        x = x + self.attention(h, h, h, attn_mask=causal, is_causal=True, need_weights=False)[0]
        y, aux_loss = self.moe(self.moe_norm(x))
        return x + y, aux_loss


class LanguageModel(nn.Module):
    def __init__(self, width: int, length: int, num_experts: int, router: type[mk.routers.Router]) -> None:
        super().__init__()
        self.embedding, self.positions = nn.Embedding(256, width), nn.Parameter(torch.zeros(length, width))
        self.blocks = nn.ModuleList(Block(width, num_experts, router) for _ in range(2))
        self.head = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 256))

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        causal = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
        x, aux_losses = self.embedding(tokens) + self.positions, []
        for block in self.blocks:
            x, aux_loss = block(x, causal)
            aux_losses.append(aux_loss)
        return self.head(x), torch.stack(aux_losses).sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--router", default="DeepSeekV3Router", choices=mk.routers.__all__)
    parser.add_argument("--text", type=Path, help="a file to learn; by default, Python's language reference")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--experts", type=int, default=16)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    text = args.text.read_bytes() if args.text else "\n".join(topics.values()).encode()
    if len(text) <= args.length:
        parser.error(f"--text must have more than --length = {args.length} bytes")
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, args.length + 1, 1)

    torch.manual_seed(0)
    model = LanguageModel(args.width, args.length, args.experts, getattr(mk.routers, args.router)).to(args.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    stats = mk.RoutingStats(model)
    for step in range(1, args.steps + 1):
        batch = windows[torch.randint(len(windows), (16,))].to(args.device).long()
        logits, aux_loss = model(batch[:, :-1])
        loss = F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        (loss + aux_loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        mk.update_routers(model)
        if step in (1, args.steps) or step % 50 == 0:
            summary = stats.summary(reset=True)
            overload, drops = (max(v for k, v in summary.items() if k.endswith(n)) for n in ("overload", "drop_rate"))
            print(f"step {step:4}  loss {loss.item():.3f}  worst overload {overload:.2f}  worst drop rate {drops:.1%}")


if __name__ == "__main__":
    main()
