import copy
import gc
import math
import weakref

import pytest
import torch
import transformers

import moe_kernels as mk
from moe_kernels.integrations.transformers import load_balancing_state, replace_routers
from moe_kernels.routers import DeepSeekV3Router, LossFreeRouter, MixtralRouter, SkyworkRouter, STMoERouter
from tests.integrations.models import EXPERTS, IS_OLD, WIDTH, K, assert_same, gradients, tiny_model, tokens

FAMILIES = ["mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "granitemoe", "deepseek_v3"]

# Its later name is not in transformers 5.17.
pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")


def padded(seed=0, device="cpu"):
    """Two sequences of 9, of which the first ends in 3 + seed tokens of padding."""
    ids, mask = tokens(seed=seed), torch.ones(2, 9, dtype=torch.int64)
    mask[0, 6 - seed :] = 0
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask.bool(), -100)}
    return {name: value.to(device) for name, value in batch.items()}


def step(model, **inputs):
    output = model(**inputs)
    output.loss.backward()
    return {"loss": output.loss, "logits": output.logits} | gradients(model)


def can_return_router_logits(family):
    return not (IS_OLD and family == "granitemoe")  # it raises, patched or not


def record(routers):
    """The list that each later `Routing` is appended to."""
    seen = []
    for router in routers:
        router.register_forward_hook(lambda module, args, routing: seen.append(routing))
    return seen


@pytest.mark.parametrize("family", FAMILIES)
def test_own_routing_gives_the_unpatched_model(family, device):
    model = tiny_model(family).to(device)
    inputs = padded(device=device) | {"output_router_logits": can_return_router_logits(family)}
    expected, state, parameters = step(model, **inputs), copy.deepcopy(model.state_dict()), list(model.parameters())
    logits = getattr(model(**inputs), "router_logits", None) or ()

    replace_routers(model)
    assert_same(step(model, **inputs), expected)
    assert_same(dict(enumerate(getattr(model(**inputs), "router_logits", None) or ())), dict(enumerate(logits)))
    assert_same(model.state_dict(), state, bound=0)
    assert all(after is before for after, before in zip(model.parameters(), parameters, strict=True))


@pytest.mark.parametrize(("family", "normalised"), [("qwen3_moe", True), ("deepseek_v3", False)])
def test_own_routing_follows_the_configuration(family, normalised, device):
    model = tiny_model(family, norm_topk_prob=normalised)
    expected = step(model, **padded())
    replace_routers(model)
    assert_same(step(model.to(device), **padded(device=device)), expected)


def test_recorded_logits_are_raw(device):
    """Probabilities in their place would be scored twice, and give 1.38."""
    model = tiny_model("mixtral", num_hidden_layers=1, num_local_experts=2, num_experts_per_tok=1)
    replace_routers(model, MixtralRouter, balance_coef=1.0)
    block = model.model.layers[0].mlp
    block.register_forward_pre_hook(lambda module, args: torch.ones_like(args[0]))
    block.gate.weight.data = torch.tensor([[math.log(9) / WIDTH], [0.0]]).repeat(1, WIDTH)
    output = model.to(device)(tokens(device=device), output_router_logits=True)
    assert output.router_logits[0][0].tolist() == pytest.approx([math.log(9), 0])
    assert (output.aux_loss.item(), output.router_loss.item()) == pytest.approx((1.8, 1.8))


@pytest.mark.parametrize("name", mk.routers.__all__)
def test_every_policy_trains_a_model(name):
    model = tiny_model("olmoe")
    seen = record(replace_routers(model, getattr(mk.routers, name)))
    result = step(model, **padded())
    mk.update_routers(model)
    assert all(value.isfinite().all() and value.any() for value in result.values())
    assert result.keys() > dict(model.named_parameters()).keys()
    padding = padded()["attention_mask"].flatten() == 0
    assert len(seen) == 2 and all((routing.experts[padding] == -1).all() for routing in seen)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("output_router_logits", [False, True])
def test_the_loss_is_added_once(family, output_router_logits):
    model, inputs = tiny_model(family), padded()
    seen = record(replace_routers(model, STMoERouter, balance_coef=0.5, keep_threshold=0.0))
    actual = step(model, **inputs, output_router_logits=output_router_logits and can_return_router_logits(family))

    seen.clear()
    labels = inputs.pop("labels")
    output = model(**inputs)
    assert output.router_loss == seen[0].aux_loss + seen[1].aux_loss > 0.5
    loss = model.loss_function(output.logits, labels, model.config.vocab_size) + seen[0].aux_loss + seen[1].aux_loss
    loss.backward()
    assert_same(actual, {"loss": loss, "logits": output.logits} | gradients(model))
    assert model(**inputs, labels=labels, return_dict=False)[0].item() == pytest.approx(loss.item())


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "deepseek_v3"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_two_batches_in_flight(family, reentrant):
    def run(checkpointed):
        model = tiny_model(family)
        routers = replace_routers(model, LossFreeRouter, balance_coef=0.5, capacity_factor=1.0, jitter=0.1)
        if checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        loss = 1024 * model(**padded(0)).loss + 300 * model(**padded(1)).loss
        loss.backward()
        counts = torch.stack([router.pending["counts"] for router in routers])
        assert counts.sum(1).tolist() == [(15 + 14) * K] * 2
        return {"loss": loss, "counts": counts} | gradients(model)

    assert_same(run(True), run(False))


@pytest.mark.parametrize("by_count", [False, True])
def test_accumulation_equals_one_pass(by_count):
    model, inputs = tiny_model("qwen3_moe"), padded()
    replace_routers(model, MixtralRouter, balance_coef=0.5)
    model(**inputs).loss.backward()
    expected = gradients(model)
    labels = (inputs["labels"][:, 1:] != -100).sum()
    for _ in range(4):
        (model(**inputs, num_items_in_batch=4 * labels).loss if by_count else model(**inputs).loss / 4).backward()
    assert_same(gradients(model), expected)


def test_padding_takes_no_capacity_and_enters_no_loss():
    model = tiny_model("qwen2_moe")
    seen = record(replace_routers(model, MixtralRouter, capacity=2, priority="token"))
    ids = tokens(1, 12)
    alone = model(ids[:, 4:])
    mask = (torch.arange(12) >= 4)[None]
    behind_padding = model(ids, mask, position_ids=(torch.arange(12) - 4).clamp(min=0)[None])
    assert (seen[0].experts == -1).any()
    assert_same(
        {"logits": behind_padding.logits[:, 4:], "loss": behind_padding.router_loss},
        {"logits": alone.logits, "loss": alone.router_loss},
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_statistics_count_each_real_token_once(reentrant):
    model = tiny_model("olmoe")
    replace_routers(model, MixtralRouter, capacity=2)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with mk.RoutingStats(model) as stats:
        step(model, **padded())
    summary = stats.summary()
    for layer in range(2):
        assert summary[f"model.layers.{layer}.mlp.gate.policy/tokens"] == 15
        assert summary[f"model.layers.{layer}.mlp.gate.policy/drop_rate"] >= 1 - 2 * EXPERTS / (15 * K) - 1e-9


def test_dropped_slots_add_nothing():
    model = tiny_model("mixtral", num_hidden_layers=1)
    block = model.model.layers[0].mlp.eval()
    seen = record(replace_routers(model, MixtralRouter, capacity=2))
    x = torch.randn(1, 20, WIDTH)
    actual = block(x)[0]
    model.set_experts_implementation("eager")
    assert (seen[0].experts == -1).any()
    assert_same({"y": actual}, {"y": block.experts(x[0], seen[0].experts.long().clamp(min=0), seen[0].weights)})
    with pytest.raises(ValueError, match="experts_implementation must stay 'moe_kernels'"):
        model(tokens())


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_from_padded_prompts(cache):
    model = tiny_model("granitemoe", use_cache=True).eval()
    options = {"attention_mask": padded()["attention_mask"].flip(1), "max_new_tokens": 4, "cache_implementation": cache}
    expected = model.generate(tokens(), **options)
    replace_routers(model, MixtralRouter)
    assert torch.equal(model.generate(tokens(), **options), expected)


def train_balancing(model):
    for seed in range(3):
        model(**padded(seed)).loss.backward()
        mk.update_routers(model)
    return model.eval()(tokens()).logits


def test_deepseeks_bias_moves_stays_fp32_and_is_saved_under_its_own_name(tmp_path):
    model = tiny_model("deepseek_v3", first_k_dense_replace=1)
    key, before = "model.layers.1.mlp.gate.e_score_correction_bias", copy.deepcopy(model.state_dict())
    (router,) = replace_routers(model, DeepSeekV3Router, bias_rate=0.05)
    expected = train_balancing(model)
    model.save_pretrained(tmp_path)
    unpatched = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same({"logits": unpatched(tokens()).logits}, {"logits": expected})

    moved = router.bias.clone()
    state = model.bfloat16().state_dict()
    assert state.keys() == before.keys() and torch.equal(state[key], moved) and not torch.equal(moved, before[key])
    for assign in (False, True):
        router.bias.zero_()
        model.load_state_dict(copy.deepcopy(before), assign=assign)
        assert torch.equal(router.bias, before[key])


@pytest.mark.parametrize(("family", "policy"), [("mixtral", LossFreeRouter), ("granitemoe", SkyworkRouter)])
def test_state_that_the_family_lacks_round_trips(family, policy, tmp_path):
    model = tiny_model(family)
    replace_routers(model, policy)
    expected = train_balancing(model)
    model.save_pretrained(tmp_path)

    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="Call replace_routers first"):
        load_balancing_state(loaded, tmp_path)
    replace_routers(loaded, policy)
    load_balancing_state(loaded, tmp_path)
    assert_same(loaded.state_dict(), model.state_dict(), bound=0)
    assert_same({"logits": loaded(tokens()).logits}, {"logits": expected})


@pytest.mark.parametrize("lora_first", [False, True])
def test_lora_on_experts_and_gates(lora_first):
    peft = pytest.importorskip("peft")

    def with_lora(model):
        targets = ["experts.gate_up_proj", "experts.down_proj", "gate.weight"]
        options = {"target_parameters": targets, "init_lora_weights": False, "task_type": "CAUSAL_LM"}
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=[], **options))

    expected = step(with_lora(tiny_model("qwen3_moe")), **padded())
    model = with_lora(tiny_model("qwen3_moe")) if lora_first else tiny_model("qwen3_moe")
    replace_routers(model)
    model = model if lora_first else with_lora(model)
    assert_same(step(model, **padded()), expected)
    assert all("lora_" in name for name in expected.keys() - {"loss", "logits"})

    replace_routers(model, z_coef=0.1)
    output = model(**padded())
    assert output.router_loss > 0.1 and output.loss.item() == pytest.approx(
        (expected["loss"] + output.router_loss).item()
    )


def test_a_copy_is_independent():
    model = tiny_model("mixtral")
    replace_routers(model, LossFreeRouter, balance_coef=0.1)
    twin = copy.deepcopy(model)
    expected = step(model, **padded())
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_same(step(twin, **padded()), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_an_unused_pass_is_freed(reentrant):
    model = tiny_model("mixtral")
    seen = record(replace_routers(model, MixtralRouter))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model(**padded())
    loss = weakref.ref(seen[0].aux_loss)
    seen.clear()
    gc.collect()
    assert loss() is None


def test_a_model_with_no_head_or_another_returns_the_loss():
    base = tiny_model("olmoe", auto=transformers.AutoModel)
    replace_routers(base, MixtralRouter)
    assert base(inputs_embeds=torch.randn(2, 5, WIDTH)).router_loss.requires_grad

    classifier, labels = (
        tiny_model("mixtral", auto=transformers.AutoModelForSequenceClassification),
        torch.tensor([0, 1]),
    )
    expected = classifier(tokens(), labels=labels).loss
    replace_routers(classifier, MixtralRouter)
    output = classifier(tokens(), labels=labels)
    assert (output.loss - expected).item() == pytest.approx(output.router_loss.item(), rel=1e-4)


def test_a_patched_model_compiles_to_one_graph():
    model = tiny_model("mixtral")
    replace_routers(model, STMoERouter, keep_threshold=0.0)
    expected = step(model, **padded())
    model.compile(fullgraph=True, backend="aot_eager")
    assert_same(step(model, **padded()), expected)


def test_errors_leave_the_model_as_it_was():
    with pytest.raises(ValueError, match="model must be a Mixtral.* got GptOssForCausalLM"):
        replace_routers(tiny_model("gpt_oss"))
    model = tiny_model("mixtral")
    with pytest.raises(TypeError, match="router must be a class"):
        replace_routers(model, MixtralRouter(WIDTH, EXPERTS))
    with pytest.raises((ValueError, RuntimeError), match="k must"):
        replace_routers(model, MixtralRouter, k=EXPERTS + 1)
    assert model.config._experts_implementation == "eager" and not hasattr(model(tokens()), "router_loss")

    replace_routers(model)
    with pytest.raises(RuntimeError, match="trained apart from its model"):
        model.model.layers[0].mlp(torch.randn(1, 4, WIDTH))


def test_trainer_accumulates_the_loss_as_one_batch(tmp_path):
    class UpdateRouters(transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **kwargs):
            mk.update_routers(model)

    def train(batch_size):
        model = tiny_model("deepseek_v3")
        replace_routers(model, DeepSeekV3Router, balance_coef=1.0, bias_rate=0.1)
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=batch_size,
            gradient_accumulation_steps=4 // batch_size,
            max_steps=1,
            optim="sgd",
            learning_rate=1.0,
            save_strategy="no",
            use_cpu=True,
        )
        data = [{"input_ids": ids, "labels": ids} for ids in tokens(4)]
        transformers.Trainer(model, arguments, train_dataset=data, callbacks=[UpdateRouters()]).train()
        return {name: value - initial[name] for name, value in model.state_dict().items()}

    initial = tiny_model("deepseek_v3").state_dict()
    changes = train(1)
    assert changes["model.layers.0.mlp.gate.e_score_correction_bias"].any()
    assert_same(changes, train(4))
