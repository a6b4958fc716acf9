"""Calls from several threads, on several streams, and on a device that is not the current one."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import moe_kernels as mk
from tests.ops.cases import experts_inputs, on
from tests.support import simulator_trace

ops = torch.ops.moe_kernels


def inputs(seed):
    """Sizes differ with the seed, and so does what a kernel asks of shared memory."""
    torch.manual_seed(seed)
    case = experts_inputs(70 + seed, 16, 8, 4, 2, torch.bfloat16, bias=True)
    del case["experts"], case["weights"]
    return case | {"logits": torch.randn(70 + seed, 4), "wide": torch.randn(9, 300 + 64 * seed)}


def every_kernel(case):
    leaves = {name: value.detach().requires_grad_() for name, value in case.items()}
    x, logits, wide, w_up = (leaves[name] for name in ("x", "logits", "wide", "w_up"))
    routing = mk.route(
        logits, 2, capacity=30, priority="weight", reroute=1, selection="sinkhorn", sinkhorn_iterations=2
    )
    parameters = {name: leaf for name, leaf in leaves.items() if name[:2] in ("w_", "b_")}
    outputs = [
        mk.fused_experts(x, routing.experts, routing.weights, **parameters),
        mk.unpermute(
            mk.grouped_gemm(mk.permute(x, routing.plan), w_up, routing.plan.offsets, leaves["b_up"]), routing.plan
        ),
        mk.route(wide, 3).weights,
    ]
    gradients = torch.autograd.grad(outputs, list(leaves.values()), [output.detach() for output in outputs])
    return [*outputs, *gradients, ops.margin_histogram(logits, logits[0], routing.choices, bins=8)]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("own_streams", [False, True])
def test_threads(device, own_streams):
    if own_streams and device == "cpu":
        pytest.skip("the CPU has no streams")
    cases = [on(device, inputs(seed)) for seed in range(3)]
    expected, start = [every_kernel(case) for case in cases], threading.Barrier(len(cases))
    if own_streams:
        torch.cuda.synchronize()

    def work(case):
        with torch.cuda.stream(torch.cuda.Stream()) if own_streams else contextlib.nullcontext():
            start.wait()
            return [[result.cpu() for result in every_kernel(case)] for _ in range(20 if device == "cpu" else 2)]

    with ThreadPoolExecutor(len(cases)) as pool:
        for runs, wanted in zip(pool.map(work, cases), expected, strict=True):
            assert_same(runs, [wanted] * len(runs))


def test_threads_that_ask_one_kernel_for_different_shared_memory(cuda):
    def work(num_experts):
        ids = torch.full((32, 1), num_experts - 1, device=cuda)
        return [mk.make_plan(ids, num_experts).offsets[-1].item() for _ in range(25)]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, [3000, 4096])) == [[32] * 25] * 2


def test_streams_that_overlap(cuda):
    cases = [on(cuda, inputs(seed)) for seed in range(2)]
    expected, streams, results = [every_kernel(case) for case in cases], [torch.cuda.Stream() for _ in cases], []
    for stream, case in zip(streams, cases, strict=True):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            results.append(every_kernel({name: value.clone() for name, value in case.items()}))
    torch.cuda.synchronize()
    assert_same(results, expected)


def test_every_launch_is_on_the_current_stream(cuda):
    def streams_used():
        case = on(cuda, inputs(0))
        with simulator_trace() as events:
            every_kernel(case)
        return {event["stream"] for event in events if event["kind"] == "kernel"}

    default = streams_used()
    with torch.cuda.stream(torch.cuda.Stream()):
        side = streams_used()
    assert len(default) == len(side) == 1 and default != side


def test_a_graph_holds_every_kernel(cuda):
    """Cooperative launches among them, between ones that may overlap their predecessors."""
    case, other, graph = on(cuda, inputs(0)), on(cuda, inputs(0)), torch.cuda.CUDAGraph()
    other["logits"].neg_()
    expected = every_kernel(other)
    with torch.cuda.graph(graph):
        results = every_kernel(case)
    case["logits"].neg_()
    graph.replay()
    assert_same(results, expected)


def test_a_device_that_is_not_the_current_one(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two devices")
    case = inputs(0)
    expected, results = every_kernel(on("cuda:0", case)), every_kernel(on("cuda:1", case))
    assert {result.device.index for result in results} == {1} and torch.cuda.current_device() == 0
    assert_same(results, expected)
    with pytest.raises(RuntimeError, match="bias must be on the device of logits, cuda:1, got cuda:0"):
        mk.route(case["logits"].to("cuda:1"), 2, bias=case["logits"][0].to("cuda:0"))
