"""What the property tests draw, and how often. They repeat from run to run; MOE_KERNELS_EXAMPLES=2000 draws more."""

import os

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

EXAMPLES = {"cpu": 100, "cuda": 12}
FLOATS = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
IDS = st.sampled_from([torch.int32, torch.int64])

# Each gives a tensor's values in another layout. What lies between them is NaN, or an id far out of range.
LAYOUTS = {
    "dense": lambda t, gap: t,
    "shifted": lambda t, gap: torch.cat([gap.new_zeros(1), t.flatten()])[1:].view(t.shape),
    "strided": lambda t, gap: torch.stack([t, gap], -1)[..., 0],
    "padded": lambda t, gap: torch.cat([t, gap], -1)[..., : t.shape[-1]],
    "transposed": lambda t, gap: t.mT.contiguous().mT if t.dim() > 1 else t,
}


class Draw:
    """Hypothesis draws shapes, layouts and settings, and a seed from which torch draws the values."""

    def __init__(self, data, device):
        self.data, self.device = data, device
        torch.manual_seed(self(st.integers(0, 2**32)))

    def __call__(self, strategy):
        return self.data.draw(strategy)

    def one_of(self, *values):
        return self(st.sampled_from(values))

    def flag(self):
        return self(st.booleans())

    def size(self, least, most, *rare):
        """From `least` to `most`, or else one of the larger sizes at which a kernel changes its ways."""
        return self.one_of(*rare) if rare and self.one_of(False, False, True) else self(st.integers(least, most))

    def divisor(self, number):
        return self.one_of(*(size for size in range(1, max(number, 1) + 1) if number % size == 0))

    def mask(self, tokens):
        return torch.rand(tokens) < self.one_of(0.7, 0.1, 0.0) if self.flag() else None

    def ids(self, tokens, k, experts):
        """Even or crowded, with repeats, and with some to skip."""
        crowded = (torch.rand(tokens, k) ** self.one_of(1, 4) * experts).long()
        skipped = torch.tensor([-1, experts, -(2**31)])[torch.randint(3, (tokens, k))]
        return crowded.where(torch.rand(tokens, k) >= self.one_of(0.0, 0.2, 0.9), skipped).to(self(IDS))

    def keys(self, *shape, finite=True):
        """Values within 4 of zero that every dtype holds, with few or many ties."""
        steps = self.one_of(32, 1, 0)
        keys = torch.randint(-4 * steps, 4 * steps + 1, shape) / max(steps, 1)
        if finite:
            return keys
        special = torch.tensor([torch.nan, torch.inf, -torch.inf, -0.0])[torch.randint(4, shape)]
        return keys.where(torch.rand(shape) >= self.one_of(0.05, 0.5), special)

    def placed(self, value):
        """A tensor on the device, in any layout. Anything else as it is."""
        if not torch.is_tensor(value):
            return value
        value = value.detach().to(self.device)
        gap = torch.full_like(value, torch.nan if value.is_floating_point() else 2**30 * (value.dtype != torch.bool))
        return LAYOUTS[self.one_of(*LAYOUTS)](value, gap)

    def all_placed(self, case):
        return {name: self.placed(value) for name, value in case.items()}


def for_all(check):
    """Makes a test on each device out of `check(draw)`."""

    def test(device):
        count = int(os.environ.get("MOE_KERNELS_EXAMPLES", EXAMPLES[device]))

        @settings(max_examples=count, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
        @given(st.data())
        def run(data):
            check(Draw(data, device))

        run()

    return test


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def assert_within(actual, exact, bound, name):
    excess = (actual.detach().cpu().double() - exact.detach()).abs() - bound
    assert actual.shape == exact.shape and (excess <= 0).all(), f"{name} is {excess.max():.3g} past its bound"
