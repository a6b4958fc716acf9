"""Raw operators on ids, offsets and plans that no operator made.

Each argument lies between guard values, which must stay as they are and reach no result. `.ci/sanitize` and the
simulator also see every access outside a tensor, when the same tests run on arguments with nothing around them.
"""

import contextlib
import ctypes

import pytest
import torch

import moe_kernels as mk
from moe_kernels.build import usable_tiles
from tests.ops.cases import experts_inputs, on

ops = torch.ops.moe_kernels
T, D, N, E, K = 37, 24, 16, 5, 3
ROWS = T * K
GUARD = 4096  # elements on each side


def hostile(shape, size, dtype=torch.int32):
    """Indices into `size` things: valid ones that repeat, near misses, and ones that overflow when multiplied."""
    info = torch.iinfo(dtype)
    wrong = [-1, -2, size, size + 1, 2**16, 2**30, -(2**30), 2**31 - 1, info.max, info.min, info.min + 1]
    wrong = torch.tensor(wrong, dtype=dtype)[torch.randint(len(wrong), shape)]
    return torch.randint(max(size, 1), shape, dtype=dtype).where(torch.rand(shape) < 0.6, wrong)


def hostile_offsets():
    """Sound ones, which the CPU runs on, then each kind that is not."""
    sound = torch.cat([torch.zeros(1), torch.randint(ROWS + 1, (E,)).sort().values]).int()
    return [sound, hostile((E + 1,), ROWS), sound.flip(0), sound * 2**20, sound - 3, hostile((E + 1,), ROWS).sort()[0]]


@pytest.fixture(params=["bare", "guarded"])
def call(request, device, monkeypatch):
    """Calls an operator on copies of CPU tensors, and returns its outputs."""
    monkeypatch.setenv("PTXSIM_RACE_CHECKS", "0")  # two slots that claim one row both write to it
    margin = GUARD if request.param == "guarded" else 0

    def run(op, *args, **kwargs):
        placed = []

        def place(value):
            if not torch.is_tensor(value):
                return value
            guard = value.new_full((margin,), torch.nan if value.is_floating_point() else 1)
            placed.append((memory := torch.cat([guard, value.flatten(), guard]).to(device), memory.clone()))
            return memory[margin : margin + value.numel()].view(value.shape)

        outputs = op(*map(place, args), **{name: place(value) for name, value in kwargs.items()})
        for after, before in placed:
            torch.testing.assert_close(after, before, rtol=0, atol=0, equal_nan=True)
        return outputs.cpu() if torch.is_tensor(outputs) else [output.cpu() for output in outputs]

    return run


def refused_on_the_cpu(device, bad):
    return pytest.raises(RuntimeError, match="offsets must") if bad and device == "cpu" else contextlib.nullcontext()


def assert_sound(plan, tokens, k):
    offsets, row_of_slot, slot_of_row = (tensor.flatten().long() for tensor in plan[:3])
    used = offsets[-1]
    assert offsets[0] == 0 and (offsets.diff() >= 0).all() and (slot_of_row[used:] == -1).all()
    assert row_of_slot[slot_of_row[:used]].tolist() == list(range(used))
    assert (row_of_slot == -1).sum() == tokens * k - used


@pytest.mark.parametrize("ids", [torch.int32, torch.int64])
@pytest.mark.parametrize("priority", ["choice", "prefix", "confidence"])
def test_ids(call, ids, priority):
    experts, keys = hostile((T, K), E, ids), hostile((T, K), E).view(torch.float32)
    for capacity in (None, 0, 4):
        assert_sound(call(ops.make_plan, experts, E, capacity, None, priority, keys), T, K)
        settings = {"capacity": capacity, "priority": priority, "reroute": 9, "expert_groups": E, "groups_kept": 4}
        logits = torch.randint(-(2**31), 2**31, (T, E), dtype=torch.int32).view(torch.float32)
        outputs = call(ops.route, logits, K, choices=experts, loss_counts="choices", **settings)
        assert torch.equal(outputs[2], experts.where((experts >= 0) & (experts < E), -1).int())
        assert_sound(outputs[9:], T, K)


@pytest.mark.parametrize("experts", [E, 600])
def test_what_a_routing_saved(call, experts):
    logits, choices, kept = torch.randn(T, experts), hostile((T, K), experts), hostile((T, K), experts)
    for normalize in ("none", "before_drop", "after_drop"):
        tensors = logits, None, choices, kept, torch.rand(1, 4 + experts), torch.randn(T, K), torch.randn(1, experts)
        settings = "sigmoid", normalize, 1.0, None, 0.0, 1.0, 1.0, 1.0
        assert call(ops._route_backward, *tensors, *torch.ones(3), *settings).isfinite().all()
    for bias in (torch.randn(experts), torch.full((experts,), torch.inf), 3e38 * torch.randn(experts).sign()):
        assert call(ops.margin_histogram, logits, bias, choices, bins=7).sum(1).tolist() == [T] * experts

    def tally(*ids):
        totals = ids[0].new_zeros(5 + experts + 2 * 3, dtype=torch.int64)
        ops._tally(totals, *ids, None, experts, 2**30 - 1, 3)
        return totals

    assert call(tally, choices, kept)[5:-6].sum() == ((choices >= 0) & (choices < experts)).sum()


@pytest.mark.parametrize(
    ("tokens", "k", "rows"), [(T, K, ROWS), (T, K, 7), (2, 40, 300), (0, K, 9), (T, 0, 9), (T, K, 0)]
)
@pytest.mark.parametrize("width", [0, 7, D])
def test_maps(call, tokens, k, rows, width):
    maps = hostile((tokens, k), rows), hostile((rows,), tokens * k)
    x, placed, weights = torch.ones(tokens, width), torch.ones(rows, width), torch.ones(tokens, k)
    found = (maps[0] >= 0) & (maps[0] < rows)
    assert torch.equal(call(ops.unpermute, placed, *maps, weights), x * found.sum(1, keepdim=True))
    assert torch.equal(call(ops.capacity_gather, placed[None], maps[0], maps[1][None]), x * found.sum(1, keepdim=True))

    unclaimed = (maps[1] < 0) | (maps[1] >= tokens * k)
    unclaimed[maps[0][found]] = False
    grad_rows, dots = call(ops._unpermute_backward, x, *maps, weights, placed, True)
    assert not dots[~found].any()
    for moved in (grad_rows, call(ops.permute, x, *maps), call(ops.capacity_scatter, x, maps[0], maps[1][None])[0]):
        assert not moved[unclaimed].any()


def tiles_on(device):
    return [None] if device == "cpu" else [None, *usable_tiles(device)]


def test_offsets(call, device):
    rows, w = torch.ones(ROWS, D).bfloat16(), torch.ones(E, N, D).bfloat16()
    for index, offsets in enumerate(hostile_offsets()):
        tile = tiles_on(device)[index % len(tiles_on(device))]
        for op, *args in [
            (ops._grouped_gemm, rows, w, offsets, w[..., 0], None, tile, False, False),
            (ops._grouped_outer, rows, rows, offsets, tile, False),
            (ops._grouped_sum, rows, offsets),
        ]:
            with refused_on_the_cpu(device, index):
                assert call(op, *args).isfinite().all()


@pytest.mark.parametrize("tokens", [0, 2, T])
def test_a_whole_plan(call, device, tokens):
    """The numbers mean nothing, and on CUDA may come from scratch that nothing wrote."""
    case = experts_inputs(tokens, D, N, E, K, torch.bfloat16, bias=True)
    tensors = [case[name] for name in ("x", "weights", "w_up", "w_down", "b_up", "b_down")]
    offsets = hostile_offsets()
    runs = [(0, tile) for tile in tiles_on(device)] + [(index, None) for index in range(1, len(offsets))]
    for index, tile in runs:
        maps = hostile((tokens, K), ROWS), hostile((ROWS,), tokens * K)
        skipped = (maps[0] < 0) | (maps[0] >= ROWS)
        shared = *tensors, offsets[index], *maps, "swiglu", None, tile, False
        with refused_on_the_cpu(device, index):
            y, pre = call(ops._fused_experts, *shared, False, None, None, True)
            gradients = call(ops._fused_experts_backward, *shared, torch.ones_like(pre), torch.ones_like(y), [1] * 6)
            assert not gradients[1][skipped].any()
            assert device == "cuda" or all(tensor.isfinite().all() for tensor in (y, *gradients))


@pytest.mark.parametrize("name", ["x", "weights", "w_up", "b_down"])
def test_a_tensor_with_no_memory_is_an_error(device, name):
    case = on(device, experts_inputs(T, D, N, E, K, torch.float32, bias=True))
    with pytest.raises(RuntimeError, match=f"fused_experts: all tensors must be on one device|{name} must be on"):
        mk.fused_experts(**case | {name: case[name].to("meta")})
    case[name].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=f"fused_experts: {name} has no memory"):
        mk.fused_experts(**case)


class HeapInfo(ctypes.Structure):
    _fields_ = [("before", ctypes.c_size_t * 7), ("used", ctypes.c_size_t), ("after", ctypes.c_size_t * 2)]


def test_calls_leak_no_host_memory():
    heap = getattr(ctypes.CDLL(None), "mallinfo2", None) or pytest.skip("needs glibc 2.33")
    heap.restype = HeapInfo
    case, logits = experts_inputs(2, 8, 8, E, K, torch.float32), torch.randn(2, E, requires_grad=True)

    def used_after(steps):
        for _ in range(steps):
            routing = mk.route(logits, K, capacity=1)
            mk.fused_experts(**case | {"weights": routing.weights}, tile="sm80_64x64").sum().backward()
        return heap().used

    steps, least_allocation = 2000, 32
    assert -used_after(200) + used_after(steps) < steps * least_allocation / 2
