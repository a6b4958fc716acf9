import sys

import pytest
import torch

from moe_kernels import __main__ as command
from moe_kernels.ops import permute


def test_every_check_passes(device, capsys):
    assert command.check_device(device) == 0
    assert capsys.readouterr().out.count("  ok  ") > 25


@pytest.mark.parametrize("spoil", [torch.zeros_like, lambda rows: rows * torch.nan])
def test_a_wrong_kernel_fails_the_command(monkeypatch, capsys, spoil):
    right = permute._unpermute
    monkeypatch.setattr(permute, "_unpermute", lambda *arguments: spoil(right(*arguments)))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(sys, "argv", ["moe_kernels"])
    assert command.main() == 1
    report = capsys.readouterr().out
    assert "FAILED unpermute" in report and "ok     grouped_gemm" in report and torch.__version__ in report
