"""Prints the build and the devices, and checks each kernel on each. Paste the output into a bug report."""

import argparse
import importlib.metadata
import platform
import sys

import torch

from moe_kernels.build import build_info
from moe_kernels.selfcheck import checks


def check_device(device: str) -> int:
    """Prints a line for each check, and returns how many failed."""
    failures = 0
    for check in checks(device):
        try:
            error = check.error(device)
            passed, outcome = error <= check.tolerance, f"error {error:.1e}"
        except RuntimeError as fault:
            passed, outcome = False, str(fault).partition("\n")[0]
        failures += not passed
        print(f"  {'ok' if passed else 'FAILED':7}{check.name:72} {outcome}", flush=True)
    return failures


def main() -> int:
    argparse.ArgumentParser("python -m moe_kernels", description=__doc__).parse_args()
    versions = {distribution.name: distribution.version for distribution in importlib.metadata.distributions()}
    build = build_info()
    cuda = (
        f"CUDA {build['cuda_version']} for {', '.join(build['architectures'])}" if build["cuda_version"] else "no CUDA"
    )
    print(f"moe_kernels {versions.get('torch-moe-kernels', '(not installed)')}, built with {cuda}")
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {platform.platform()}")

    print(f"\ncpu: {build['cpu_level']}, {torch.get_num_threads()} threads")
    failures = check_device("cpu")
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        print(f"\ncuda:{index}: {card.name}, sm_{card.major}{card.minor}, {card.multi_processor_count} multiprocessors")
        failures += check_device(f"cuda:{index}")
    print(f"\n{failures} checks FAILED" if failures else "\nAll checks passed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
