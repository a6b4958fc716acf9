"""Every benchmark, by family."""

from . import experts, gemm, movement, routing

BENCHMARKS = [*routing.BENCHMARKS, *movement.BENCHMARKS, *gemm.BENCHMARKS, *experts.BENCHMARKS]
