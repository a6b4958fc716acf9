"""Times calls on the CPU or a CUDA device. Times are in seconds, and NaN where the device has no clock."""

import math
import os
import random
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints each start and stop

Step = Callable[[], Any]

CACHE_FLUSH_BYTES = 128 << 20  # over twice an H100's L2, or a processor's last cache
LONGEST_GRAPHED = 2e-3  # beyond this, launch costs no longer show
FEWEST_ROUNDS, MOST_ROUNDS = 3, 200


class Timer:
    def __init__(self, device: str) -> None:
        self.cuda = device == "cuda"
        self._filler = torch.ones(CACHE_FLUSH_BYTES // 4, device=device)

    def once(self, step: Step, *, cold: bool = False) -> float:
        if cold:
            self._filler.sum()  # reading leaves no dirty lines for the step to write back
        if not self.cuda:
            start = time.perf_counter()
            step()
            return time.perf_counter() - start
        begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        begin.record()
        step()
        end.record()
        end.synchronize()
        return begin.elapsed_time(end) / 1e3

    def in_turns(self, steps: dict[str, Step], seconds: float, *, cold: bool, calls: int = 1) -> dict[str, list[float]]:
        """Gives each step a turn in every round, in random order, so that clocks, load and neighbours touch all alike.

        A turn is `calls` calls in a row. A step drops out once it has had its `seconds`.
        """
        samples: dict[str, list[float]] = {name: [] for name in steps}
        spent = dict.fromkeys(steps, 0.0)
        for round_index in range(MOST_ROUNDS):
            for name, step in random.sample(list(steps.items()), len(steps)):
                if samples[name] and math.isnan(samples[name][0]):
                    continue
                if round_index < FEWEST_ROUNDS or spent[name] < seconds:
                    turn, start = partial(_repeat, step, calls) if calls > 1 else step, time.perf_counter()
                    samples[name].append(self.once(turn, cold=cold) / calls)
                    spent[name] += time.perf_counter() - start
        return samples

    def as_graph(self, step: Step) -> Step | None:
        """The replay of a short CUDA step. None if the step is long, or waits for the host."""
        if not self.cuda or self.once(step) > LONGEST_GRAPHED:
            return None
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        except RuntimeError:
            return None
        finally:
            torch.cuda.set_sync_debug_mode("default")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            step()
        return partial(_replay, graph, step)

    def peak_bytes(self, step: Step) -> int:
        """The most that the step holds from torch's allocator at one time, its results included."""
        if self.cuda:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            step()
            return torch.cuda.max_memory_allocated() - before
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
            step()
        events = recording.profiler.kineto_results.events()  # type: ignore[union-attr]
        held = peak = 0
        for event in sorted((e for e in events if e.name() == "[memory]"), key=lambda e: e.start_ns()):
            held += event.nbytes()
            peak = max(peak, held)
        return peak


def _repeat(step: Step, calls: int) -> None:
    for _ in range(calls):
        step()


def _replay(graph: torch.cuda.CUDAGraph, owner_of_its_inputs: Step) -> None:
    graph.replay()
