"""Fails on what a simulator cannot see: spills, serialised wgmma, or a Hopper GEMM without its instructions.

Usage: check_machine_code.py BUILD_LOG LIBRARY, for a build with CUDAFLAGS=-Xptxas=-v, and cuobjdump on the PATH.
"""

import re
import subprocess
import sys
from pathlib import Path

HOPPER_INSTRUCTIONS = ("HGMMA", "UTMALDG", "USETMAXREG")


def faults(log: str, sass: str) -> list[str]:
    reports = re.findall(r"Function properties for (\S+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores", log)
    found = [
        f"{kernel} has {stack} bytes of stack and spills {spilled}"
        for kernel, stack, spilled in reports
        if int(stack) or int(spilled)
    ]
    found += [line.strip() for line in log.splitlines() if "(C75" in line]
    gemms = [code for code in sass.split("Function : ")[1:] if "wgmma_gemm_kernel" in code.partition("\n")[0]]
    found += [f"{code.split()[0]} has no {name}" for code in gemms for name in HOPPER_INSTRUCTIONS if name not in code]
    print(f"{len(reports)} reports from ptxas, {len(gemms)} Hopper GEMMs, {len(found)} faults")
    return found if reports and gemms else [*found, "the log has no report from ptxas, or the library no Hopper GEMM"]


if __name__ == "__main__":
    build_log, library = sys.argv[1:]
    disassembly = subprocess.check_output(["cuobjdump", "-sass", "-arch", "sm_90a", library], text=True)
    sys.exit("\n".join(faults(Path(build_log).read_text(), disassembly)) or None)
