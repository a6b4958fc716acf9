"""Routing recorded from published implementations. tests/data/routing/README.md has the credits and the format."""

import json
import math
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch

import moe_kernels as mk
from moe_kernels import routers

DATA = Path(__file__).parents[1] / "data" / "routing"
CASES = {case["name"]: case for case in json.loads((DATA / "index.json").read_text())["cases"]}
PRIORITIES = {"choice_then_token": "choice", "choice_then_confidence": "confidence", None: "choice"}


def arrays_of(case, device):
    with np.load(DATA / "cases.npz") as data:
        return {
            name: torch.tensor(data[f"{case['name']}/{name}"]).to(device) for name in case["inputs"] + case["expected"]
        }


def capacity_of(case):
    settings, rule = case["settings"], case["settings"]["capacity"]
    if rule is None or "fixed" in rule:
        return rule and rule["fixed"]
    slots = case["tokens"] // settings["token_groups"] * (settings["k"] if rule["times_k"] else 1)
    return max(rule["min"], getattr(math, rule["rounding"])(Fraction(str(rule["factor"])) * slots / case["experts"]))


def settings_of(case):
    """The case's settings, as the keywords that `route` and every router take."""
    settings = case["settings"]
    groups = settings["expert_groups"] or {}
    return {name: settings[name] for name in ("k", "score", "normalize", "scale")} | {
        "selection": settings["selection"].removesuffix("_first"),
        "expert_groups": groups.get("count"),
        "groups_kept": groups.get("keep"),
        "group_top": groups.get("sum_of_top"),
        "capacity": capacity_of(case),
        "capacity_group_size": case["tokens"] // settings["token_groups"],
        "loss_group_size": case["tokens"] // settings["token_groups"],
        "priority": PRIORITIES.get(settings["priority"], settings["priority"]),
        "keep_threshold": settings["random_keep_threshold"] or 0.0,
        "route_masked": settings["padding"] == "statistics_only",
        "loss_counts": "first" if (settings["balance_loss"] or {}).get("counts") == "first_choice" else "top_k",
    }


def inputs_of(arrays):
    names = {"valid": "mask", "uniform": "noise", "gumbel": "gumbel"}
    return {ours: arrays[theirs] for theirs, ours in names.items() if theirs in arrays}


def assert_matches(actual, expected, name):
    tolerance = 1e-7 + 1e-5 * expected.abs().max().item()
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, check_dtype=False, msg=lambda it: name + it)


def check_routing(case, arrays, logits, routing):
    experts, k = case["experts"], case["settings"]["k"]
    combine = logits.new_zeros(case["tokens"], experts + 1).scatter(1, routing.experts.long() + 1, routing.weights)[
        :, 1:
    ]
    assert torch.equal(combine != 0, arrays["combine"] != 0)
    assert routing.plan.offsets.diff().tolist() == arrays["kept_counts"].tolist()

    results = {"combine": combine, "z_loss": routing.z_loss}
    if loss := case["settings"]["balance_loss"]:
        ours = experts / (1 if loss["counts"] == "first_choice" else k)
        theirs = {"E": experts, "E/k": experts / k, "1/E": 1 / experts}[loss["constant"]]
        results["balance_loss"] = routing.balance_loss * (theirs / ours)
    for name in {"combine", "z_loss", "balance_loss"} & arrays.keys():
        assert_matches(results[name], arrays[name], name)
        scalar = (combine * arrays["probe"]).sum() if name == "combine" else results[name]
        (grad,) = torch.autograd.grad(scalar, logits, retain_graph=True)
        assert_matches(grad, arrays[f"grad_{name}"], f"grad_{name}")


def check_router(case, router, device):
    arrays = arrays_of(case, device)
    router.to(device)
    if "bias" in arrays:
        router.bias.copy_(arrays["bias"])
    for counts in arrays.get("earlier_counts", []):
        choices = torch.arange(case["experts"]).repeat_interleave(counts.cpu().long()).view(-1, router.k)
        router(torch.zeros(len(choices), 1, device=device), choices=choices.to(device)).aux_loss.backward()
    logits = arrays["logits"].requires_grad_()
    groups = case["settings"]["token_groups"]
    check_routing(case, arrays, logits, router.route(logits.unflatten(0, (groups, -1)), **inputs_of(arrays)))
    if "capacity" in arrays:
        assert router.slots(case["tokens"] // groups) == arrays["capacity"]
    if "bias_after" in arrays:
        mk.update_routers(router)
        assert_matches(router.bias, arrays["bias_after"], "bias_after")


@pytest.mark.parametrize("name", CASES)
def test_every_case(device, name):
    """Through `route`, or through the router that keeps the state which the case needs."""
    case = CASES[name]
    settings, update = settings_of(case), case["settings"]["bias_update"]
    if update and update["rule"] == "sign":
        check_router(case, routers.LossFreeRouter(1, case["experts"], bias_rate=update["rate"], **settings), device)
    elif update:
        check_router(case, routers.QuantileRouter(1, case["experts"], bins=update["bins"], **settings), device)
    elif "earlier_counts" in case["inputs"]:
        check_router(case, routers.GlobalBatchRouter(1, case["experts"], **settings), device)
    else:
        arrays = arrays_of(case, device)
        logits = arrays["logits"].requires_grad_()
        check_routing(case, arrays, logits, mk.route(logits, bias=arrays.get("bias"), **settings, **inputs_of(arrays)))


@pytest.mark.parametrize(
    ("name", "policy", "settings"),
    [
        ("gshard_paper", routers.GShardRouter, {}),
        ("st_moe_top2", routers.STMoERouter, {}),
        ("st_moe_top_n", routers.STMoERouter, {"k": 3, "capacity_factor": 2 / 3}),
        ("switch", routers.SwitchRouter, {"capacity_group_size": "sequence", "loss_group_size": "sequence"}),
        ("deepspeed_top1_random_priority", routers.DeepSpeedRouter, {}),
        ("deepspeed_top1_gumbel_dropless", routers.DeepSpeedRouter, {"selection": "gumbel", "capacity_factor": None}),
        ("deepspeed_top2", routers.DeepSpeedRouter, {"k": 2, "capacity_factor": 1.25, "selection": "top_k"}),
        ("fairscale_top2", routers.DeepSpeedRouter, {"k": 2}),
        (
            "deepspeed_top2_gumbel_min_capacity",
            routers.DeepSpeedRouter,
            {"k": 2, "capacity_factor": 0.5, "min_capacity": 8},
        ),
        ("deepspeed_topk_by_weight", routers.DeepSpeedRouter, {"k": 4}),
        ("mixtral", routers.MixtralRouter, {}),
        ("jetmoe", routers.JetMoERouter, {}),
        ("deepseek_moe", routers.DeepSeekMoERouter, {}),
        ("deepseek_v2_device_limited", routers.DeepSeekV2Router, {"scale": 16.0, "capacity_factor": None}),
        ("deepseek_v3", routers.DeepSeekV3Router, {}),
        ("megatron_deepseek_v3_training", routers.DeepSeekV3Router, {}),
        ("megatron_sinkhorn_top1", routers.SinkhornRouter, {}),
        ("megatron_sinkhorn_topk", routers.SinkhornRouter, {"k": 2}),
        ("megatron_global_batch_loss", routers.GlobalBatchRouter, {}),
        ("quantile_balancing", routers.QuantileRouter, {"k": 4}),
    ],
)
def test_a_policy_defaults_to_its_source(device, name, policy, settings):
    check_router(CASES[name], policy(1, CASES[name]["experts"], **settings), device)
