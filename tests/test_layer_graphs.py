"""The whole layer under torch.compile, torch.export and CUDA graphs."""

from functools import partial

import pytest
import torch
import torch._functorch.config
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import moe_kernels as mk
from tests.layers import D, E, assert_equal, make_layer, step

# Dropless with a bias, and a capacity that follows the number of tokens. Torch would specialise on a capacity of 1.
LAYERS = {
    "dropless": partial(make_layer, shared_mix="learned"),
    "capacity": partial(
        make_layer, "SwitchRouter", jitter=0.0, min_capacity=2, experts={"bias": True, "activation": "relu"}
    ),
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def batches(device):
    """In the second, all tokens are alike, so that most experts are empty."""
    for x in (torch.randn(7, D), torch.randn(1, D).repeat(64, 1), torch.randn(100, D)):
        yield x.to(device), (torch.rand(len(x)) < 0.9).to(device)


def check_compiled(kind, backend, device):
    eager, layer = LAYERS[kind]().to(device), LAYERS[kind]().to(device)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for number, (x, mask) in enumerate(batches(device)):
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            torch.testing.assert_close(step(layer, x, mask, call=compiled), step(eager, x, mask))
        assert_equal(layer.router.pending, eager.router.pending)
        for module in (eager, layer):
            mk.update_routers(module)


@pytest.mark.parametrize("kind", LAYERS)
def test_compiles_once(kind, device):
    check_compiled(kind, "aot_eager", device)


def test_compiles_once_with_inductor():
    check_compiled("dropless", "inductor", "cpu")


@pytest.mark.parametrize("kind", LAYERS)
def test_compiled_with_no_tokens(kind, device):
    layer = LAYERS[kind]().to(device)
    results = step(
        layer, torch.empty(0, D, device=device), call=torch.compile(layer, fullgraph=True, backend="aot_eager")
    )
    assert results["output"].shape == (0, D)
    assert not any(value.any() for value in results.values())


@pytest.mark.parametrize("inside", [False, True], ids=["autocast-outside", "autocast-inside"])
@torch._functorch.config.patch(backward_pass_autocast="off")  # as in eager mode, where backward is called outside it
def test_compiled_autocast_and_checkpointing(inside):
    def run(compile):
        layer, autocast = make_layer(), torch.autocast("cpu", torch.bfloat16)

        def forward(x):
            with torch.autocast("cpu", torch.bfloat16, enabled=inside or torch.is_autocast_enabled("cpu")):
                return checkpoint(layer, x, use_reentrant=False)

        call = compile(forward) if inside else autocast(compile(forward))
        return step(layer, torch.randn(24, D), call=call) | layer.router.pending

    torch.testing.assert_close(run(partial(torch.compile, fullgraph=True, backend="aot_eager")), run(lambda f: f))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("kind", LAYERS)
def test_export_saves_and_runs_at_any_length(kind, strict, tmp_path):
    layer, tokens = LAYERS[kind]().eval(), {0: torch.export.Dim("tokens")}
    program = torch.export.export(layer, next(batches("cpu")), dynamic_shapes=(tokens, tokens), strict=strict)
    targets = {node.target for node in program.graph.nodes}
    assert {torch.ops.moe_kernels.route.default, torch.ops.moe_kernels.fused_experts.default} <= targets
    torch.export.save(program, tmp_path / "layer.pt2")
    for module in (torch.export.load(tmp_path / "layer.pt2").module(), program.run_decompositions().module()):
        for x, mask in batches("cpu"):
            torch.testing.assert_close(module(x, mask), layer(x, mask))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_an_exported_layer_trains_its_router(dtype, batch_invariant, strict):
    layer = make_layer("MixtralRouter", experts={"batch_invariant": batch_invariant}).to(dtype)
    x = torch.randn(20, D).to(dtype)
    exported = torch.export.export(layer, (x,), strict=strict).module()
    actual, expected = (torch.autograd.grad(m(x)[0].sum(), m.router.weight) for m in (exported, layer))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("name", ["project", "route", "permute", "unpermute", "grouped_gemm", "experts"])
def test_forward_mode_is_refused_and_not_zero(name):
    layer, x = make_layer("MixtralRouter").bfloat16().requires_grad_(False), torch.randn(E, D).bfloat16()
    plan = mk.make_plan(torch.arange(E)[:, None], E)
    function = {
        "project": layer.router.logits,
        "route": lambda x: mk.route(x, 2).weights,
        "permute": lambda x: mk.permute(x, plan),
        "unpermute": lambda x: mk.unpermute(x, plan),
        "grouped_gemm": lambda x: mk.grouped_gemm(x, layer.experts.w_up, plan.offsets),
        "experts": lambda x: layer.experts(x, torch.zeros(E, 1).int(), torch.ones(E, 1)),
    }[name]
    with pytest.raises(RuntimeError, match="functorch transforms"):
        torch.func.jvp(function, (x,), (x,))
    with torch.no_grad(), forward_ad.dual_level():
        function(x)
        with pytest.raises(NotImplementedError, match="forward mode"):
            function(forward_ad.make_dual(x, x))


class KernelCalls(TorchDispatchMode):
    """Keeps the arguments of the last call of each of the extension's operators."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "moe_kernels":
            self.calls[operator] = tree_map_only(torch.Tensor, torch.Tensor.detach, args)
        return operator(*args, **kwargs or {})


def test_opcheck_on_every_kernel(device):
    """The public operators have theirs beside their other tests. These are what a compiled graph calls."""
    layer, x = make_layer("QuantileRouter", experts={"bias": True}).to(device), torch.randn(6, D, device=device)
    with KernelCalls() as recorded, mk.RoutingStats(layer):
        step(layer, x)
        routing = layer.router(x)
        plan = mk.make_plan(routing.experts, E)
        rows = mk.grouped_gemm(mk.permute(x, plan), layer.experts.w_up, plan.offsets, layer.experts.b_up)
        mk.unpermute(rows, plan, routing.weights).sum().backward()
        make_layer("MixtralRouter").router.bfloat16().logits(x.cpu().bfloat16())
        torch.ops.moe_kernels._add_after(torch.zeros_like(routing.counts), routing.counts, [x])

    kernels = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("moe_kernels::_")}
    assert {operator.name() for operator in recorded.calls} == kernels
    for operator, args in recorded.calls.items():
        torch.library.opcheck(operator, args, test_utils=("test_schema", "test_faketensor"))


def train_step(layer, x, mask):
    y, aux_loss = layer(x, mask)
    return y, aux_loss, *torch.autograd.grad(y.float().square().sum() + aux_loss, [x, *layer.parameters()])


@pytest.mark.parametrize("kind", LAYERS)
def test_no_sync_and_a_cuda_graph_replays_new_routing(kind, cuda):
    layer = LAYERS[kind]().to(cuda, torch.bfloat16)
    x = torch.randn(40, D, device=cuda, dtype=torch.bfloat16, requires_grad=True)
    mask = torch.ones(40, dtype=torch.bool, device=cuda)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            train_step(layer, x, mask)
            mk.update_routers(layer)
    finally:
        torch.cuda.set_sync_debug_mode("default")

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        captured = train_step(layer, x, mask)
    captured = [tensor.detach() for tensor in captured]
    for new in (torch.randn(1, D).expand(40, D), torch.randn(40, D)):
        x.detach().copy_(new)
        mask.copy_(torch.rand(40) < 0.8)
        graph.replay()
        assert_equal(captured, list(train_step(layer, x, mask)))
