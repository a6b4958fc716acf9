"""The tolerance rule, and the simulator's trace."""

import os

import pytest
import torch

FLOOR_ROUNDINGS = 4


def relative_error(actual, exact):
    """The largest error, over the largest exact value."""
    assert actual.shape == exact.shape
    if exact.numel() == 0:
        return 0.0
    error = (actual.detach().cpu().double() - exact.detach().cpu()).abs().max().item()
    return error / max(exact.abs().max().item(), 1e-300)


def assert_within_rule(actual, plain, exact, name="output", dtype=None):
    """Against float64, at most twice the error of plain PyTorch in the same dtype, with a floor of a few roundings."""
    assert actual.dtype == plain.dtype, name
    floor = FLOOR_ROUNDINGS * torch.finfo(dtype or actual.dtype).eps / 2
    bound = max(2 * relative_error(plain, exact), floor)
    assert bound < 0.5, f"{name}: zeros would pass"
    error = relative_error(actual, exact)
    assert error <= bound, f"{name}: relative error {error:.3g} is over {bound:.3g}"


def outputs_and_gradients(function, inputs, probe=None):
    """Calls `function(**inputs)`, and backpropagates `probe` to its floating-point inputs."""
    leaves = {name: value.detach().requires_grad_(value.is_floating_point()) for name, value in inputs.items()}
    output = function(**leaves)
    if probe is None:
        probe = torch.randn(output.shape).to(output.dtype)
    wanted = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    gradients = torch.autograd.grad(output, list(wanted.values()), probe.to(output))
    return {"output": output} | dict(zip(wanted, gradients, strict=True)), probe


def check_against_reference(function, reference, inputs, device):
    """Holds the output and every gradient of `function` on `device` to the rule. `inputs` are CPU tensors by name."""
    plain, probe = outputs_and_gradients(reference, inputs)
    widened = {name: value.double() if value.is_floating_point() else value for name, value in inputs.items()}
    exact, _ = outputs_and_gradients(reference, widened, probe)
    actual, _ = outputs_and_gradients(function, {name: value.to(device) for name, value in inputs.items()}, probe)
    for name in exact:
        # An fp32 gradient, such as the routing weights', is a sum of values that were rounded to the output's dtype.
        coarser = max(actual[name].dtype, actual["output"].dtype, key=lambda dtype: torch.finfo(dtype).eps)
        assert_within_rule(actual[name], plain[name], exact[name], name, coarser)
    return actual


def simulator_trace():
    """A context that yields the launches, operators and syncs made inside it. Skips the test outside ptxsim."""
    if "PTXSIM" not in os.environ:
        pytest.skip("needs the simulator's counters")
    import ptxsim

    return ptxsim.record()
