"""What the installed extension was built with."""

import importlib
from typing import TypedDict

import torch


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


def usable_tiles(device: torch.device | str) -> list[str]:
    """The tiles that can be forced on a CUDA device."""
    build = build_info()
    hopper = "sm_90a" in build["architectures"] and torch.cuda.get_device_capability(device)[0] == 9
    return [tile for tile in build["tiles"] if hopper or not tile.startswith("sm90")]
