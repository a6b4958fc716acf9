"""Generates text with a transformers MoE model on our kernels, and times it beside transformers' own paths.

python examples/generate.py --dtype bfloat16
"""

import argparse
import time
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import moe_kernels.integrations.transformers  # noqa: F401  (registers "moe_kernels")

IMPLEMENTATIONS = ("moe_kernels", "eager", "grouped_mm")
FP32_TOLERANCE = 1e-4


def generate(model: Any, prompt: Any, new_tokens: int) -> tuple[Tensor, float]:
    """Returns exactly so many greedy tokens, and the seconds that they took, prompt included."""
    start = time.perf_counter()
    output = model.generate(**prompt, min_new_tokens=new_tokens, max_new_tokens=new_tokens, do_sample=False).cpu()
    return output[0, -new_tokens:], time.perf_counter() - start


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a name or a directory")
    parser.add_argument("--prompt", default="Explain in a few sentences what a mixture of experts is.")
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3, help="the implementations take turns; the best time counts")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if args.new_tokens < 1 or args.rounds < 1:
        parser.error("--new-tokens and --rounds must be positive")

    tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    model: Any = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=args.dtype, experts_implementation="moe_kernels"
    )
    model.to(args.device)
    chat = [{"role": "user", "content": args.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(args.device)

    logits = {}
    for name in IMPLEMENTATIONS:  # also warms up
        model.set_experts_implementation(name)
        logits[name] = model(**prompt).logits.float()

    seconds = dict.fromkeys(IMPLEMENTATIONS, float("inf"))
    for round_ in range(args.rounds):
        for name in IMPLEMENTATIONS:
            model.set_experts_implementation(name)
            tokens, elapsed = generate(model, prompt, args.new_tokens)
            seconds[name] = min(seconds[name], elapsed)
            if (round_, name) == (0, "moe_kernels"):
                print(tokenizer.decode(tokens, clean_up_tokenization_spaces=False), end="\n\n", flush=True)

    print(f"{args.device}, {args.dtype}, {prompt.input_ids.shape[1]} prompt tokens, {args.new_tokens} new")
    print(f"{'experts':<12} {'tokens/s':>9} {'x eager':>8}  logits' relative difference from eager")
    differences = {name: (logits[name] - logits["eager"]).abs().max() / logits["eager"].abs().max() for name in logits}
    for name, elapsed in seconds.items():
        print(f"{name:<12} {args.new_tokens / elapsed:9.2f} {seconds['eager'] / elapsed:8.2f}  {differences[name]:.1e}")
    if args.dtype == "float32" and not differences["moe_kernels"] <= FP32_TOLERANCE:
        raise SystemExit(f"the logits differ from eager's by more than {FP32_TOLERANCE}")


if __name__ == "__main__":
    main()
