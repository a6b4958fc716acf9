"""Started collapsed, each policy spreads the load again, while a task trains the same router."""

import pytest
import torch

import moe_kernels as mk
from moe_kernels import routers
from tests.routers.support import POLICIES

EXPERTS, WIDTH, STEPS = 8, 16, 300

# The published settings suit runs of 100,000 steps. Here the losses count for more, and biases move faster.
LOSS_BOOST, BIAS_RATE = 100, 0.01


def overloads(router):
    """The busiest expert's choices over the mean, before and after training. The worst is E / k."""
    layer = mk.MoE(router, mk.Experts(EXPERTS, WIDTH, 8))
    with torch.no_grad():
        router.weight.mul_(3)
        router.weight[: router.k, 0] += 6  # the first feature is always 1
    router.z_coef /= LOSS_BOOST  # it balances nothing
    optimizer = torch.optim.AdamW(layer.parameters(), weight_decay=0, foreach=True)
    target = torch.randn(WIDTH, WIDTH) / WIDTH

    def batch(sequences):
        return torch.randn(sequences, 32, WIDTH).index_fill(2, torch.tensor(0), 1)

    def overload():
        choices = router(batch(64)).choices
        if router.settings.get("loss_counts") == "first":  # all that GShard's loss sets out to balance
            choices = choices[:, 0]
        counts = choices[choices >= 0].bincount()
        return (counts.max() * EXPERTS / counts.sum()).item()

    before = overload()
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = 0.05 * (1 - step / STEPS)
        if isinstance(router, routers.LossFreeRouter):
            router.bias_rate = BIAS_RATE * (1 - step / STEPS)
        x = batch(16)
        y, aux_loss = layer(x)
        ((y - x @ target).square().mean() + LOSS_BOOST * aux_loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        mk.update_routers(layer)
    return before, overload()


@pytest.mark.parametrize("name", [name for name in POLICIES if name not in ("ExpertChoice", "Sinkhorn")])
def test_recovers_from_collapse(name):
    before, after = overloads(POLICIES[name](WIDTH, EXPERTS, k=1 if name in ("Switch", "DeepSpeed") else 2))
    assert before > 3
    assert after < 1.5


def test_expert_choice_never_collapses():
    assert overloads(routers.ExpertChoiceRouter(WIDTH, EXPERTS)) == (1, 1)


def test_sinkhorn_undoes_a_collapse_at_once():
    """It evens out scores. Choices follow only roughly once training has flattened the logits. The worst is 8."""
    before, after = overloads(routers.SinkhornRouter(WIDTH, EXPERTS))
    assert before < 1.5
    assert after < 2


def test_without_balancing_the_collapse_stays():
    assert overloads(routers.Router(WIDTH, EXPERTS, balance_coef=0.0))[1] > 3
