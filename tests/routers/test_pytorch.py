"""Routers under the rest of PyTorch: precision, set-up, compilation, graphs and streams."""

import copy
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import moe_kernels as mk
from moe_kernels import routers
from tests.routers.support import STATEFUL, each_policy, loss_of
from tests.support import assert_within_rule, simulator_trace


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_logits_are_fp32(device, dtype, weight_dtype, autocast):
    router = routers.MixtralRouter(24, 8, device=device).to(weight_dtype)
    x, probe = torch.randn(3, 5, 24, device=device).to(dtype).requires_grad_(), torch.randn(3, 5, 8)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        logits, routing = router.logits(x), router(x)
    assert routing.logits.dtype == routing.weights.dtype == routing.aux_loss.dtype == torch.float32

    wide = [tensor.detach().cpu().double().requires_grad_() for tensor in (x, router.weight)]
    exact = wide[0] @ wide[1].T
    assert_within_rule(logits, wide[0].float() @ wide[1].float().T, exact)
    grads = torch.autograd.grad(logits, (x, router.weight), probe.to(device))
    plain = torch.autograd.grad(wide[0].float() @ wide[1].float().T, wide, probe)
    for actual, rounded, expected in zip(grads, plain, torch.autograd.grad(exact, wide, probe.double()), strict=True):
        assert_within_rule(actual, rounded.to(actual.dtype), expected)


@pytest.mark.parametrize("tokens", [0, 1, 5, 40, 300])
@pytest.mark.parametrize(("width", "experts"), [(70, 130), (1100, 70)])
def test_logits_are_not_rounded(device, dtype, tokens, width, experts):
    router = routers.MixtralRouter(width, experts, device=device, dtype=dtype)
    x, weight = torch.randint(-30, 31, (tokens, width)), torch.randint(-30, 31, (experts, width))
    with torch.no_grad():
        router.weight.copy_(weight)
        assert torch.equal(router.logits(x.to(device, dtype)).cpu(), (x @ weight.T).float())


def test_opcheck_on_the_projection(device, dtype):
    x, weight = (torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in [(2, 3, 16), (4, 16)])
    torch.library.opcheck(torch.ops.moe_kernels.project, (x, weight))


def test_no_fp32_copy_of_the_input_is_saved(device):
    router, x = routers.MixtralRouter(16, 4, device=device).bfloat16(), torch.randn(9, 16, device=device).bfloat16()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.dtype) or tensor, lambda it: it):
        router.logits(x)
    assert saved == [torch.bfloat16] * 2


@each_policy(STATEFUL)
def test_meta_device_set_up(device, policy):
    with torch.device("meta"):
        router = policy(8, 4)
        assert router(torch.empty(2, 3, 8)).weights.shape == (6, 2)
    router.to_empty(device=device).reset_parameters()
    expected = policy(8, 4, device=device)
    torch.testing.assert_close((list(router.buffers()), router.pending), (list(expected.buffers()), expected.pending))
    assert 0 < router.weight.abs().max() <= 8**-0.5


@each_policy(STATEFUL)
def test_state_is_saved_but_counts_are_not(policy):
    router, x = policy(8, 4), torch.randn(30, 8)
    loss_of(router(x)).backward()
    assert set(router.state_dict()) <= {"weight", "bias", "coef"}
    mk.update_routers(router)
    loaded = policy(8, 4)
    loaded.load_state_dict(router.state_dict())
    for other in (loaded, pickle.loads(pickle.dumps(router))):
        torch.testing.assert_close(loss_of(other(x)), loss_of(router(x)), rtol=0, atol=0)


@each_policy(STATEFUL)
def test_forward_passes_may_run_ahead_of_backward_passes(policy):
    router = policy(8, 4)
    in_turn, batches = copy.deepcopy(router), torch.randn(3, 10, 8)
    for loss in [loss_of(router(x)) for x in batches]:
        loss.backward()
    for x in batches:
        loss_of(in_turn(x)).backward()
    torch.testing.assert_close(router.pending, in_turn.pending)


def test_results_may_be_changed_in_place():
    router = routers.DeepSeekV3Router(8, 4).bfloat16()
    routing = router.route(router.logits(torch.randn(2, 3, 8).bfloat16()).mul_(2))
    routing.aux_loss.add_(routing.weights.mul_(2)[:, 0].sum()).backward()
    assert router.pending["counts"].sum() == 12
    assert router.weight.grad.any()


def step(router, call, x, mask):
    torch.manual_seed(1)
    router.zero_grad()
    routing = call(x, mask)
    loss_of(routing).backward()
    outputs = routing.experts, routing.weights, routing.aux_loss, routing.plan.slot_of_row
    return outputs, router.weight.grad, copy.deepcopy(router.pending)


@torch._dynamo.config.patch(error_on_recompile=True)
def check_compiled(router, backend, shapes, wrap=lambda router: router, dtype=torch.float32):
    eager, device = copy.deepcopy(router), router.weight.device
    stats = [mk.RoutingStats(it) for it in (router, eager)]
    compiled = torch.compile(wrap(router), backend=backend, fullgraph=True, dynamic=True)
    for shape in shapes:
        x, mask = torch.randn(*shape, 8, device=device).to(dtype), torch.rand(shape, device=device) < 0.8
        torch.testing.assert_close(step(router, compiled, x, mask), step(eager, eager, x, mask))
        mk.update_routers(torch.nn.ModuleList([router, eager]))
    assert stats[0].summary() == stats[1].summary()


@each_policy()
def test_compiles_once_for_all_sizes(policy):
    check_compiled(policy(8, 16), "aot_eager", [(2, 7), (4, 16), (5, 20)])


@each_policy(["Switch", "DeepSeekV3"])
def test_compiles_on_the_device_in_bf16(cuda, policy):
    check_compiled(policy(8, 16, device=cuda).bfloat16(), "aot_eager", [(20,), (64,)], dtype=torch.bfloat16)


def test_inductor_keeps_the_counts():
    check_compiled(routers.DeepSeekV3Router(8, 16, capacity_factor=1.1), "inductor", [(7,), (64,), (100,)])


@each_policy(["DeepSeekV3", "Quantile", "GlobalBatch"])
def test_compiled_checkpointing_counts_once(policy):
    def wrap(router):
        return lambda x, mask: checkpoint(router, x, mask, use_reentrant=False)

    check_compiled(policy(8, 16), "aot_eager", [(2, 7), (4, 16)], wrap)


@each_policy(["GShard", "DeepSpeed", "DeepSeekV2", "DeepSeekV3", "Skywork", "ExpertChoice"])
@pytest.mark.parametrize("strict", [False, True])
def test_export(policy, strict):
    router, x = policy(8, 16).eval(), torch.randn(5, 33, 8)
    sizes = ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},)
    exported = torch.export.export(router, (torch.randn(2, 7, 8),), dynamic_shapes=sizes, strict=strict)
    actual, expected = exported.module()(x), router(x)
    torch.testing.assert_close((loss_of(actual), vars(actual.plan)), (loss_of(expected), vars(expected.plan)))


@each_policy()
def test_nothing_waits_for_the_device(cuda, policy):
    router, x = policy(8, 16, device=cuda), torch.randn(2, 9, 8, device=cuda)
    mask, stats = torch.rand(2, 9, device=cuda) < 0.8, mk.RoutingStats(router)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss_of(router(x, mask)).backward()
        mk.update_routers(router)
        router.eval()(x, mask)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert stats.summary()["router/tokens"] == 2 * mask.sum()


@pytest.mark.parametrize(
    ("policy", "launches"),
    [(routers.MixtralRouter, 3), (routers.DeepSeekV3Router, 3), (routers.SwitchRouter, 4), (routers.OpenMoERouter, 5)],
)
def test_launches_after_the_logits(cuda, policy, launches):
    router = policy(8, 16, device=cuda)
    logits = router.logits(torch.randn(2, 300, 8, device=cuda))
    with simulator_trace() as events:
        router.route(logits)
    assert [event["kind"] for event in events] == ["kernel"] * launches


@each_policy(["DeepSeekV3", "OpenMoE", "Quantile", "Sinkhorn", "MultiObjective"])
def test_a_cuda_graph_replays_a_step_with_new_routing(cuda, policy):
    router, x = policy(8, 16, device=cuda), torch.randn(2, 80, 8, device=cuda)

    def train(router):
        routing = router(x)
        (grad,) = torch.autograd.grad(loss_of(routing), router.weight)
        mk.update_routers(router)
        return routing.experts, routing.plan.offsets, grad, list(router.buffers())

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        train(router)
    torch.cuda.current_stream().wait_stream(stream)
    eager, graph = copy.deepcopy(router), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = train(router)
    for _ in range(2):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(captured, train(eager))
