import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from moe_kernels.parallel import Placement, parameter_groups
from tests.parallel import cases
from tests.parallel.training import SET_UPS, pyramid, train_beside_one_process

OPTIONS = StateDictOptions(flatten_optimizer_state_dict=True)  # by name, whatever the parameter groups


def adam(model):
    # With the usual epsilon, a gradient that is zero but for rounding would take a whole step.
    return torch.optim.Adam(parameter_groups(model.parameters()), lr=0.1, eps=0.01, foreach=True)


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer, options=OPTIONS), strict=True))


def load(model, optimizer, folder):
    state = state_of(model, optimizer)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"], options=OPTIONS
    )


def build(set_up, load):
    inner = pyramid()
    model = SET_UPS[set_up](inner)
    optimizer = adam(model)
    inner.layers[0].experts.rebalance(load, optimizer=optimizer)
    return model, optimizer


def train_and_save(set_up, folder):
    plain = pyramid()
    torch.manual_seed(0)
    model, optimizer = build(set_up, [9, 8, 7, 1, 1, 2, 3, 4])
    plain_optimizer = adam(plain)
    train_beside_one_process(model, plain, optimizer, plain_optimizer)
    dcp.save(state_of(model, optimizer), checkpoint_id=folder / "saved")
    if dist.get_rank() == 0:
        torch.save((plain.state_dict(), plain_optimizer.state_dict()), folder / "expected.pt")


def expected(folder):
    plain = pyramid()
    optimizer = adam(plain)
    for holder, state in zip((plain, optimizer), torch.load(folder / "expected.pt"), strict=True):
        holder.load_state_dict(state)
    return plain, optimizer


def load_and_train(set_up, folder):
    torch.manual_seed(1)
    model, optimizer = build(set_up, [1, 1, 2, 9, 9, 8, 3, 3])
    load(model, optimizer, folder / "saved")
    plain, plain_optimizer = expected(folder)
    cases.assert_same_state(getattr(model, "module", model), plain)
    train_beside_one_process(model, plain, optimizer, plain_optimizer)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    ("saving", "loading"),
    [((4, "ep+fsdp"), (2, "ep+ddp")), ((2, "ep+ddp"), (4, "ep+fsdp")), ((4, "ep+ddp"), (2, "ep+ddp"))],
    ids=str,
)
def test_saves_at_one_world_size_and_placement_and_loads_at_another(on_ranks, tmp_path, saving, loading):
    on_ranks(saving[0], train_and_save, set_up=saving[1], folder=tmp_path)
    on_ranks(loading[0], load_and_train, set_up=loading[1], folder=tmp_path)

    alone = pyramid()
    state = alone.state_dict()
    dcp.load({"model": state}, checkpoint_id=tmp_path / "saved")
    cases.assert_same_state(alone, expected(tmp_path)[0])


def test_state_dict_is_the_plain_layers_under_replicas(world):
    plain, other = cases.make_layer(), cases.make_layer()
    layer = cases.spread(plain)
    layer.experts.place(Placement.balanced([1, 1, 30, 1, 1, 20, 1, 1], world, replicas=4))
    cases.assert_same_state(layer, plain)
    x = torch.randn(9, cases.WIDTH)
    for source, state in ((other, other.state_dict()), (plain, cases.spread(plain).state_dict())):
        layer.load_state_dict(state)
        cases.assert_close(layer(x)[0], source(x)[0])
    with pytest.raises(RuntimeError, match="size mismatch for experts.w_up"):
        layer.load_state_dict(cases.make_layer(expert_size=4).state_dict())
