"""Gloo ranks on loopback that stay up, and run one test function after another."""

import importlib
import multiprocessing
import os
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

TIMEOUT = 120  # seconds, for one test

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["moe_kernels.parallel.degree", "torch.distributed.checkpoint.state_dict", "pytest"])


class Ranks:
    def __init__(self, size):
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, theirs = zip(*(_context.Pipe() for _ in range(size)), strict=True)
        self.processes = [
            _context.Process(target=_serve, args=(rank, size, self.folder.name, pipe), daemon=True)
            for rank, pipe in enumerate(theirs)
        ]
        for process, pipe in zip(self.processes, theirs, strict=True):
            process.start()
            pipe.close()

    def run(self, function, arguments):
        """Calls `function` on every rank. Raises at the first failure, after which the ranks are of no more use."""
        for pipe in self.pipes:
            pipe.send((function.__module__, function.__name__, arguments))
        running, deadline = list(self.pipes), time.monotonic() + TIMEOUT
        while running:
            answered = wait(running, max(deadline - time.monotonic(), 0))
            assert answered, f"ranks {[self.pipes.index(pipe) for pipe in running]} hang"
            for pipe in answered:
                if failure := pipe.recv():
                    raise AssertionError(f"on rank {self.pipes.index(pipe)}:\n{failure}")
                running.remove(pipe)

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


def _serve(rank, size, folder, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = timedelta(seconds=TIMEOUT)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, size, rank)
    while True:
        module, name, arguments = pipe.recv()
        torch.manual_seed(0)
        try:
            getattr(importlib.import_module(module), name)(**arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())
