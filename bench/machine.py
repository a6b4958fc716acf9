"""What the benchmark ran on, and the most that it can do."""

import importlib.metadata
import platform
import re
import time
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

import moe_kernels as mk

from .timing import Step, Timer

COPY_BYTES = 256 << 20
PACKAGES = {"torch", "transformers", "triton", "liger-kernel", "megatron-core", "sonic-moe"}


@dataclass(frozen=True)
class Probe:
    """A step whose time follows one of the ceilings."""

    step: Step
    seconds: float  # at best
    rate: float  # the ceiling when the step takes that long, in bytes or FLOPs a second


class Machine:
    def __init__(self, timer: Timer) -> None:
        self.timer = timer
        self.device = "cuda" if timer.cuda else "cpu"
        self.notes: list[str] = []
        self.gemm = cache(self._gemm)

        source = torch.ones(COPY_BYTES, dtype=torch.uint8, device=self.device)
        copy = self._probe(partial(torch.ones_like(source).copy_, source), 2 * COPY_BYTES)
        self.copy_rates = {"torch": copy.rate}
        self.card = None
        if timer.cuda:
            try:
                self.copy_rates["cupy"] = _cupy_copy_rate()
            except Exception as error:
                self.notes.append(f"no copy rate from CuPy: {error}")
            try:
                self.card = Card()
            except Exception as error:
                self.notes.append(f"no clocks or energy from NVML: {error}")
        self.copy = replace(copy, rate=max(self.copy_rates.values()))

    def ceiling(self, flops: float, moved_bytes: float, dtype: torch.dtype) -> tuple[Step, float]:
        """The probe of the ceiling that is tighter for a task, and how many runs of it the task is worth."""
        probe, amount = self.copy, moved_bytes
        if flops and flops / self.gemm(dtype).rate > moved_bytes / self.copy.rate:
            probe, amount = self.gemm(dtype), flops
        return probe.step, amount / probe.rate / probe.seconds

    def describe(self) -> dict[str, Any]:
        installed = {d.name.replace("_", "-"): d.version for d in importlib.metadata.distributions()}
        return {
            "device": torch.cuda.get_device_name() if self.timer.cuda else _processor(),
            "threads": torch.get_num_threads(),
            "python": platform.python_version(),
            "packages": {name: installed[name] for name in sorted(PACKAGES & installed.keys())},
            "build": mk.build_info(),
            "copy_bytes_per_second": self.copy_rates,
            "card": self.card.describe() if self.card else None,
            "notes": self.notes,
        }

    def _probe(self, step: Step, amount: float) -> Probe:
        seconds = min(self.timer.in_turns({"": step}, 0.3, cold=False)[""])
        return Probe(step, seconds, amount / seconds)

    def _gemm(self, dtype: torch.dtype) -> Probe:
        """The best rate of square products, grown until one takes 20 ms. A processor may do better in fp32."""
        steps: dict[str, Step] = {}
        for side in (256, 512, 1024, 2048, 4096, 8192):
            matrix = torch.randn(side, side, dtype=dtype, device=self.device)
            step = steps[str(side)] = partial(torch.mm, matrix, matrix.T)
            if not min(self.timer.once(step) for _ in range(3)) < 0.02:
                break
        # The largest stands for the fastest, so a busy spell must touch both alike.
        best = {int(side): min(times) for side, times in self.timer.in_turns(steps, 0.5, cold=False).items()}
        own = Probe(step, best[side], max(2 * size**3 / seconds for size, seconds in best.items()))
        if self.timer.cuda or dtype == torch.float32:
            return own
        return max(own, self.gemm(torch.float32), key=lambda probe: probe.rate)


class Card:
    """The current CUDA device, as NVML sees it."""

    def __init__(self) -> None:
        import pynvml

        pynvml.nvmlInit()
        self.nvml = pynvml
        uuid = torch.cuda.get_device_properties(torch.cuda.current_device()).uuid
        self.handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        self.state()

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.nvml.nvmlDeviceGetName(self.handle),
            "driver": self.nvml.nvmlSystemGetDriverVersion(),
            "power_limit_watts": self.nvml.nvmlDeviceGetEnforcedPowerLimit(self.handle) / 1e3,
            "max_sm_mhz": self.nvml.nvmlDeviceGetMaxClockInfo(self.handle, self.nvml.NVML_CLOCK_SM),
        }

    def state(self) -> dict[str, int]:
        """`throttling` is NVML's mask of reasons, without the one for an idle card."""
        reasons = self.nvml.nvmlDeviceGetCurrentClocksEventReasons(self.handle)
        return {
            "sm_mhz": self.nvml.nvmlDeviceGetClockInfo(self.handle, self.nvml.NVML_CLOCK_SM),
            "memory_mhz": self.nvml.nvmlDeviceGetClockInfo(self.handle, self.nvml.NVML_CLOCK_MEM),
            "throttling": reasons & ~self.nvml.nvmlClocksEventReasonGpuIdle,
        }

    def joules(self, step: Step) -> float:
        """Of one step, from half a second of them: the counter moves only every 20 to 100 ms."""
        before, start, count = self.nvml.nvmlDeviceGetTotalEnergyConsumption(self.handle), time.perf_counter(), 0
        while time.perf_counter() - start < 0.5:
            step()
            torch.cuda.synchronize()
            count += 1
        return (self.nvml.nvmlDeviceGetTotalEnergyConsumption(self.handle) - before) / 1e3 / count


def _cupy_copy_rate() -> float:
    import cupy
    from cupyx.profiler import benchmark

    with cupy.cuda.Device(torch.cuda.current_device()):
        source, target = cupy.ones(COPY_BYTES, cupy.uint8), cupy.empty(COPY_BYTES, cupy.uint8)
        return 2 * COPY_BYTES / float(benchmark(cupy.copyto, (target, source), n_repeat=20).gpu_times.min())


def _processor() -> str:
    return re.findall(r"model name\s*: (.*)|\Z", Path("/proc/cpuinfo").read_text())[0] or platform.machine()
