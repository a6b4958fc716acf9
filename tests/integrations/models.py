"""Tiny random transformers models, and how two runs of one are compared."""

import inspect

import torch
import transformers
from packaging.version import Version

import moe_kernels.integrations.transformers  # noqa: F401
from tests.support import relative_error

VOCABULARY, WIDTH, EXPERTS, K = 64, 32, 8, 2
IS_OLD = Version(transformers.__version__) < Version("5.27")

# A family takes those that its configuration has.
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 24,
    "moe_intermediate_size": 24,
    "moe_hidden_size": WIDTH,
    "shared_expert_intermediate_size": 16,
    "moe_shared_expert_intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_experts": EXPERTS,
    "num_local_experts": EXPERTS,
    "n_routed_experts": EXPERTS,
    "moe_num_experts": EXPERTS,
    "num_experts_per_tok": K,
    "top_k_experts": K,
    "moe_topk": K,
    "moe_k": K,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 0,
    "num_dense_layers": 0,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
    "linear_num_heads": 2,
    "linear_head_dim": 16,
    "mamba_num_heads": 8,
    "ssm_state_size": 8,
    "chunk_size": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.2,  # large enough that the experts matter, and that clamps bite
    "swiglu_limit": 1.0,
    "use_cache": False,
}


def tiny_config(family, **settings):
    config_class = transformers.CONFIG_MAPPING[family]
    fields = inspect.signature(config_class).parameters
    sizes = {name: value for name, value in SIZES.items() if name in fields}
    if "qk_rope_head_dim" in sizes:
        sizes.pop("head_dim", None)
    return config_class(**sizes | settings)


def tiny_model(family, implementation="eager", auto=transformers.AutoModelForCausalLM, **settings):
    """The same weights on every call. Biases and norms, which start constant, are random too."""
    torch.manual_seed(0)
    model = auto.from_config(tiny_config(family, **settings), experts_implementation=implementation)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and tensor.numel() > 1 and tensor.min() == tensor.max() and "A_log" not in name:
            tensor.add_(0.1 * torch.randn_like(tensor))
    return model


def tokens(batch=2, length=9, device="cpu", seed=0):
    return torch.randint(3, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(seed)).to(device)


def gradients(model):
    """Takes the gradients out of the model."""
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return found


def assert_same(actual, expected, bound=1e-4):
    """Two fp32 runs of a model: tensors by name."""
    assert actual.keys() == expected.keys()
    for name in expected:
        assert relative_error(actual[name], expected[name]) <= bound, name
