"""What the experts ask of a GPU: launches, syncs and bytes."""

import pytest
import torch

import moe_kernels as mk
from tests.ops.cases import TILES, experts_inputs, on, skip_unless_card_runs
from tests.support import simulator_trace


def trainable(case):
    return {name: value.requires_grad_(value.is_floating_point()) for name, value in case.items()}


def launches(events):
    """Ours and PyTorch's own."""
    assert not [event for event in events if event["kind"] == "sync"]
    return [event for event in events if event["kind"] in ("kernel", "aten", "memcpy", "memset")]


def total(events, *counters):
    return sum(event[counter] for event in events if event["kind"] == "kernel" for counter in counters)


@pytest.mark.parametrize("tokens", [5, 300, 9000])
@pytest.mark.parametrize("bias", [False, True])
def test_launches(cuda, tokens, bias):
    case = trainable(on(cuda, experts_inputs(tokens, 16, 8, 4, 2, torch.bfloat16, bias=bias)))
    with simulator_trace() as forward:
        y = mk.fused_experts(**case)
    ones = y.new_ones(()).expand(y.shape)  # as from y.sum(), which costs a copy
    with simulator_trace() as backward:
        torch.autograd.grad(y, [value for value in case.values() if value.requires_grad], ones)
    assert len(launches(forward)) <= 5 and len(launches(backward)) <= 6


@pytest.mark.parametrize("tokens", [1, 2, 3, 4])
@pytest.mark.parametrize(("num_experts", "k"), [(3, 3), (64, 8), (3, 12)])
def test_decode_takes_three_launches(cuda, tokens, num_experts, k):
    case = on(cuda, experts_inputs(tokens, 64, 32, num_experts, k, torch.bfloat16, bias=True))
    with simulator_trace() as events:
        mk.fused_experts(**case)
    assert len(launches(events)) == 3


def test_frozen_weights_cost_nothing(cuda):
    case = on(cuda, experts_inputs(100, 64, 32, 4, 2, torch.bfloat16))
    y = mk.fused_experts(**case | {"x": case["x"].requires_grad_()})
    probe = torch.ones_like(y)
    with simulator_trace() as events:
        torch.autograd.grad(y, case["x"], probe)
    assert len(launches(events)) == 3


@pytest.mark.parametrize("fp8", [False, True])
def test_one_token_reads_each_active_weight_once(cuda, fp8):
    case = experts_inputs(1, 1024, 256, 16, 4, torch.bfloat16) | {"experts": torch.tensor([[9, 0, 15, 4]])}
    if fp8:
        for name in ("w_up", "w_down"):
            case[name], case[f"{name}_scale"] = mk.quantize_fp8(case[name])
    active = 4 * (case["w_up"][0].nbytes + case["w_down"][0].nbytes)
    case = on(cuda, case)
    with simulator_trace() as events:
        mk.fused_experts(**case)
    tokens = active // case["w_up"].itemsize // 32 * 2  # each block of 32 weight rows reads its input, from L2
    assert active < total(events, "global_sector_bytes") - tokens < 1.1 * active
    assert total(events, "shared_conflict_wavefronts", "local_bytes") == 0


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("tile", TILES)
def test_no_bank_conflicts_or_local_memory_and_whole_sectors(cuda, tile, transpose):
    skip_unless_card_runs(tile)
    case = trainable(on(cuda, experts_inputs(128, 256, 256, 3, 2, torch.bfloat16, transpose=transpose)))
    plan, probe = mk.make_plan(case["experts"], 3), torch.ones_like(case["x"])
    with simulator_trace() as events:
        mk.fused_experts(**case, plan=plan, tile=tile).backward(probe)
    assert total(events, "shared_conflict_wavefronts", "local_bytes") == 0
    for kernel in (event for event in events if event["kind"] == "kernel"):
        assert total([kernel], "global_read_bytes", "global_write_bytes") >= 0.9 * kernel["global_sector_bytes"]


@pytest.mark.parametrize("tokens", [2, 200])
def test_a_graph_replays_with_new_routing(cuda, tokens):
    case = trainable(on(cuda, experts_inputs(tokens, 64, 32, 6, 2, torch.bfloat16)))
    leaves, probe = [value for value in case.values() if value.requires_grad], torch.randn_like(case["x"])

    def step():
        y = mk.fused_experts(**case)
        return y.detach(), *torch.autograd.grad(y, leaves, probe)

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    for highest in (6, 1, 3):  # scratch is reused from one replay to the next
        case["experts"].copy_(torch.randint(-1, highest, (tokens, 2)))
        graph.replay()
        assert all(torch.equal(replayed, eager) for replayed, eager in zip(captured, step(), strict=True))
