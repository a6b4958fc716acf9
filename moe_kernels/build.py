"""What the installed extension was built with."""

import importlib
from typing import TypedDict


class BuildInfo(TypedDict):
    cuda_version: str | None
    architectures: list[str]
    cpu_level: str
    tiles: list[str]


def build_info() -> BuildInfo:
    """The CUDA version (None in a CPU-only build) and architectures, the CPU vector level, and the GEMM's tiles."""
    build = importlib.import_module("moe_kernels._build")
    return {
        "cuda_version": build.cuda_version or None,
        "architectures": [f"sm_{name}" for name in build.cuda_architectures.split()],
        "cpu_level": build.cpu_level,
        "tiles": list(build.tiles),
    }
