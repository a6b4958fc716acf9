import pytest
import torch
import transformers

from tests.integrations.models import tiny_config

UNREACHED = {
    "switch_transformers": {},
    "nllb-moe": {},
    "jetmoe": {},
    "llama4_text": {},
    "dbrx": {"d_model": 32, "n_heads": 2, "n_layers": 1, "attn_config": {"rope_theta": 1e4}},
    "doge": {"is_moe": True},
}


def build(config, implementation):
    with torch.device("meta"):
        return transformers.AutoModel.from_config(config, experts_implementation=implementation)


@pytest.mark.parametrize("family", UNREACHED)
def test_a_family_without_the_hook_is_refused(family):
    with pytest.raises(ValueError, match="experts_implementation='moe_kernels' cannot serve"):
        build(tiny_config(family, **UNREACHED[family]), "moe_kernels")

    model = build(tiny_config(family, **UNREACHED[family]), "eager")
    with pytest.raises(ValueError, match=f"cannot serve {type(model).__name__}"):
        model.set_experts_implementation("moe_kernels")
    assert model.config._experts_implementation == "eager"


def test_a_dense_tower_beside_the_experts_is_accepted():
    config = transformers.Qwen3VLMoeConfig(text_config={"num_hidden_layers": 1}, vision_config={"depth": 1})
    model = build(config, "moe_kernels")
    assert model.language_model.layers[0].mlp.experts.config._experts_implementation == "moe_kernels"
