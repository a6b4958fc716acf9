import pytest
import torch
import transformers
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS, FP8Experts
from transformers.integrations.moe import use_experts_implementation

import moe_kernels as mk
from moe_kernels.integrations.transformers import experts as hook
from tests.integrations.models import EXPERTS, IS_OLD, WIDTH, K, assert_same, gradients, tiny_config, tiny_model, tokens
from tests.support import assert_within_rule, relative_error

# Family, settings, and the activation that is fused. None runs the module's own methods.
CASES = {
    **{
        family: (family, {}, "swiglu")
        for family in (
            *("mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "flex_olmo", "granitemoe", "granitemoeshared", "phimoe"),
            *("deepseek_v2", "deepseek_v3", "glm4_moe", "ernie4_5_moe", "minimax_m2", "cohere2_moe", "afmoe"),
            *("exaone_moe", "hunyuan_v1_moe", "solar_open", "jamba"),
        )
    },
    "transposed": ("aria_text", {}, "swiglu"),
    "interleaved": ("gpt_oss", {}, "swiglu_oai"),
    "biased": ("openai_privacy_filter", {}, None),
    "ungated": ("nemotron_h", {}, "relu2"),
    "ungated-relu": ("nemotron_h", {"mlp_hidden_act": "relu"}, "relu"),
    "ungated-gelu": ("nemotron_h", {"mlp_hidden_act": "gelu"}, "gelu"),
    "ungated-gelu-tanh": ("nemotron_h", {"mlp_hidden_act": "gelu_new"}, "gelu_tanh"),
    "ungated-silu": ("nemotron_h", {"mlp_hidden_act": "silu"}, None),
    "ungated-transposed-norm": ("ergo", {}, None),
    "norm": ("muse_spark_text", {}, None),
    "geglu-tanh": ("gemma4_text", {"enable_moe_block": True, "hidden_size_per_layer_input": 0}, "geglu_tanh"),
    "geglu": ("mixtral", {"hidden_act": "gelu"}, "geglu"),
    "swish": ("mixtral", {"hidden_act": "swish"}, "swiglu"),
    "gated-relu": ("mixtral", {"hidden_act": "relu"}, None),
    "clamp-deepseek": ("deepseek_v4", {"mlp_layer_types": ["moe", "moe"]}, "swiglu"),
    "clamp-hy": ("hy_v4", {}, "swiglu"),
    "clamp-glm": ("glm5_next_text", {"qk_rope_head_dim": 0, "mlp_layer_types": ["sparse", "sparse"]}, "swiglu"),
    "clamp-halves": ("minimax_m3_vl_text", {}, None),
    "clamp-after": ("bailing_hybrid", {}, None),
    "soft-caps": ("inkling2_text", {}, None),
    "fp32-gate": ("beam", {"mlp_layer_types": ["sparse", "sparse"]}, None),
    "zero-compute": (
        "longcat_flash",
        {"num_layers": 1, "ffn_hidden_size": 24, "expert_ffn_hidden_size": 24, "zero_expert_num": 2, "head_dim": 8},
        "swiglu",
    ),
}


@pytest.fixture
def calls(monkeypatch):
    """The activation of each call of the hook, or None for one that ran the module's methods."""
    seen = []

    def fused(*args, **kwargs):
        seen.append(kwargs["activation"])
        return mk.fused_experts(*args, **kwargs)

    def unpermute(*args):
        seen.append(None)
        return mk.unpermute(*args)

    monkeypatch.setattr(hook, "fused_experts", fused)
    monkeypatch.setattr(hook, "unpermute", unpermute)
    return seen


def case_model(case):
    family, settings, _ = CASES[case]
    if IS_OLD and (family not in transformers.CONFIG_MAPPING or family in ("aria_text", "longcat_flash")):
        pytest.skip("needs a later transformers")
    return tiny_model(family, auto=transformers.AutoModel, **settings).eval()


def experts_of(model):
    return next(module for module in model.modules() if hasattr(module, "is_concatenated"))


def output_and_gradients(model, ids):
    output = model(input_ids=ids)[0]
    output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output))
    return {"output": output} | gradients(model)


def check_case(case, device, calls):
    model = case_model(case)
    expected = output_and_gradients(model, tokens())
    model.to(device).set_experts_implementation("moe_kernels")
    assert_same(output_and_gradients(model, tokens(device=device)), expected)
    assert set(calls) == {CASES[case][2]}


@pytest.mark.parametrize("case", CASES)
def test_family_matches_eager(case, calls):
    check_case(case, "cpu", calls)


@pytest.mark.parametrize("case", ["mixtral", "deepseek_v3", "interleaved", "norm"])
def test_family_matches_eager_on_cuda(case, cuda, calls):
    check_case(case, cuda, calls)


def run_experts(module, implementation, x, ids, weights):
    module.config._experts_implementation = implementation
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    y = module(x, ids, weights)
    y.backward(torch.linspace(-1, 1, y.numel()).view(y.shape).bfloat16().to(y))
    return {"output": y, "x": x.grad, "weights": weights.grad} | gradients(module)


@pytest.mark.parametrize("case", ["mixtral", "gated-relu"])
def test_bf16_model_with_fp32_routing_weights(case, device):
    module = experts_of(case_model(case)).bfloat16()
    x, ids, weights = torch.randn(40, WIDTH).bfloat16(), torch.randint(EXPERTS, (40, K)), torch.rand(40, K)
    plain = run_experts(module, "eager", x, ids, weights)
    exact = run_experts(module.double(), "eager", x.double(), ids, weights.double())
    actual = run_experts(module.to(device, torch.bfloat16), "moe_kernels", *(t.to(device) for t in (x, ids, weights)))
    for name in exact:
        assert_within_rule(actual[name], plain[name], exact[name], name, torch.bfloat16)


@pytest.mark.parametrize("case", ["mixtral", "interleaved", "biased", "norm"])
def test_expert_parallel_sentinel_is_skipped(case, device):
    module = experts_of(case_model(case))
    x, ids = torch.randn(12, WIDTH), torch.randint(EXPERTS, (12, K))
    local = (torch.rand(12, K) < 0.5).index_fill(0, torch.tensor(3), False)
    weights = torch.rand(12, K) * local
    expected = run_experts(module, "eager", x, ids, weights)
    expected["weights"] *= local
    inputs = (t.to(device) for t in (x, ids.where(local, EXPERTS), weights))
    actual = run_experts(module.to(device), "moe_kernels", *inputs)
    assert_same(actual, expected)
    assert not actual["weights"].cpu()[~local].any() and not actual["output"][3].any()


@pytest.mark.parametrize(
    ("case", "name", "value"),
    [("mixtral", "_apply_gate", lambda pre: pre[:, ::2].tanh()), ("interleaved", "alpha", 1.1)],
)
def test_a_changed_gate_is_called(case, name, value, calls):
    module = experts_of(case_model(case))
    setattr(module, name, value)
    inputs = torch.randn(12, WIDTH), torch.randint(EXPERTS, (12, K)), torch.rand(12, K)
    assert_same(run_experts(module, "moe_kernels", *inputs), run_experts(module, "batched_mm", *inputs))
    assert calls == [None]


@pytest.mark.parametrize("case", ["mixtral", "gated-relu"])
def test_autocast_returns_the_tokens_dtype(case):
    module = experts_of(case_model(case))
    inputs = torch.randn(40, WIDTH), torch.randint(EXPERTS, (40, K)), torch.rand(40, K)
    exact = module(*inputs)
    with torch.autocast("cpu", torch.bfloat16):
        plain = module(*inputs)
        module.config._experts_implementation = "moe_kernels"
        assert_within_rule(module(*inputs), plain, exact, dtype=torch.bfloat16)


def test_saving_loading_and_generating(tmp_path, calls):
    model = tiny_model("granitemoe", use_cache=True).eval()
    expected = model.generate(tokens(), max_new_tokens=4)
    model.set_experts_implementation("moe_kernels")
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="moe_kernels")
    assert_same(loaded.state_dict(), model.state_dict(), bound=0)
    assert torch.equal(loaded.generate(tokens(), max_new_tokens=4), expected)
    assert calls


@pytest.mark.parametrize("case", ["mixtral", "gated-relu"])
def test_model_compiles_to_one_graph(case):
    model = case_model(case)
    expected = output_and_gradients(model, tokens())
    model.set_experts_implementation("moe_kernels")
    model.compile(fullgraph=True, backend="aot_eager")
    assert_same(output_and_gradients(model, tokens()), expected)


def test_lora_on_the_stacked_weights(device, calls):
    peft = pytest.importorskip("peft")
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=4, target_modules=[], target_parameters=targets, init_lora_weights=False)
    model = peft.get_peft_model(tiny_model("qwen3_moe"), config)
    expected = output_and_gradients(model, tokens())
    model.set_experts_implementation("moe_kernels")
    actual = output_and_gradients(model.to(device), tokens(device=device))
    assert_same(actual, expected)
    adapters = actual.keys() - {"output"}
    assert calls and len(adapters) == 8 and all("lora_" in name and actual[name].any() for name in adapters)


def fp8_experts(config, block_size):
    module_class = type("Quantised", (FP8Experts,), {})
    return use_experts_implementation(module_class, experts_interface=ALL_FP8_EXPERTS_FUNCTIONS)(config, block_size)


@pytest.mark.parametrize(("hidden_act", "fused"), [("silu", "swiglu"), ("relu", None)])
@torch.no_grad()
def test_fp8_experts(hidden_act, fused, device, calls):
    plain = experts_of(tiny_model("mixtral", hidden_size=144, intermediate_size=128, hidden_act=hidden_act))
    quantised = fp8_experts(plain.config, (128, 128))
    for name in ("gate_up_proj", "down_proj"):
        values, scales = mk.quantize_fp8(getattr(plain, name))
        quantised.load_state_dict({name: values, f"{name}_scale_inv": scales}, strict=False)
        getattr(plain, name).copy_(mk.dequantize_fp8(values, scales))
    inputs = torch.randn(3, 144), torch.randint(EXPERTS, (3, K)), torch.rand(3, K)
    expected = plain(*inputs)
    quantised.config._experts_implementation = "moe_kernels"
    assert relative_error(quantised.to(device)(*(t.to(device) for t in inputs)), expected) < 1e-4
    assert calls == [fused]


def test_other_fp8_blocks_are_refused():
    module = fp8_experts(tiny_config("mixtral", experts_implementation="moe_kernels"), (8, 8))
    with pytest.raises(ValueError, match=r"weight_block_size \(128, 128\), got .* \(8, 8\)"):
        module(torch.randn(3, WIDTH), torch.zeros(3, K, dtype=torch.int64), torch.ones(3, K))
