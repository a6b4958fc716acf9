"""Turning a capacity factor into a number of slots."""

import math
from fractions import Fraction


class CapacityFactor:
    """A factor as a ratio of integers: 1.1 * 400 / 8 is then 55, not 56, and the token count may be symbolic."""

    def __init__(self, name: str, value: float) -> None:
        if not 0 < value < math.inf:
            raise ValueError(f"router: {name} must be positive and finite, got {value}")
        self.value = value
        self.numerator, self.denominator = Fraction(value).limit_denominator(10**6).as_integer_ratio()

    def slots(self, num_slots: int, num_experts: int) -> int:
        """The ceiling of factor * num_slots / num_experts."""
        divisor = self.denominator * num_experts
        return (self.numerator * num_slots + divisor - 1) // divisor
