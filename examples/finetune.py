"""Fine-tunes a transformers MoE model under another balancing policy.

python examples/finetune.py --router GlobalBatchRouter --output tuned
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import moe_kernels as mk
from moe_kernels.integrations.transformers import replace_routers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a name or a directory")
    parser.add_argument("--router", default="GlobalBatchRouter", choices=mk.routers.__all__)
    parser.add_argument("--text", type=Path, help="a file to learn; by default, Python's language reference")
    parser.add_argument("--all-weights", action="store_true", help="train everything, and not only the routers")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--output", type=Path, help="a new directory to save the model in")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if args.output and args.output.exists():
        parser.error(f"--output must not exist, got {args.output}")

    tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    text = args.text.read_text() if args.text else "\n".join(topics.values())
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < args.length:
        parser.error(f"--text must have at least --length = {args.length} tokens")
    windows = tokens.unfold(0, args.length, 1)

    model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
    model.to(args.device).train().requires_grad_(args.all_weights)
    for router in replace_routers(model, getattr(mk.routers, args.router)):
        router.weight.requires_grad_()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=args.learning_rate)
    stats = mk.RoutingStats(model)

    torch.manual_seed(0)
    for step in range(1, args.steps + 1):
        batch = windows[torch.randint(len(windows), (4,))].to(args.device)
        output = model(batch, labels=batch, use_cache=False)
        output.loss.backward()  # includes the routers' loss
        optimizer.step()
        optimizer.zero_grad()
        mk.update_routers(model)
        overload = max(value for name, value in stats.summary(reset=True).items() if name.endswith("overload"))
        losses = f"loss {output.loss.item():.3f}  of which routers {output.router_loss.item():.3f}"
        print(f"step {step:3}  {losses}  worst overload {overload:.2f}", flush=True)

    if args.output:
        model.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)


if __name__ == "__main__":
    main()
