"""Runs the examples at a tiny size, with nothing downloaded."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

from tests.integrations.models import VOCABULARY, tiny_model

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a script as a command would, and returns what it printed."""

    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run_script


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A random Granite model, whose tokens are characters."""
    directory = tmp_path_factory.mktemp("checkpoint")
    tiny_model("granitemoe", use_cache=True).save_pretrained(directory)
    characters = tokenizers.models.BPE({chr(ord("A") + i): i for i in range(VOCABULARY)}, [])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(characters))
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(directory)
    return directory


def losses(printed):
    return [float(loss) for loss in re.findall(r"loss (\S+)", printed)]


def test_train(run):
    first, last = losses(run("train.py", "--steps", 30, "--width", 32, "--length", 16, "--device", "cpu"))
    assert last < first - 1


def test_finetune(run, checkpoint, tmp_path):
    (tmp_path / "text").write_text("abcdefgh")
    arguments = ["--model", checkpoint, "--text", tmp_path / "text", "--output", tmp_path / "tuned", "--device", "cpu"]
    printed = losses(run("finetune.py", *arguments, "--length", 8, "--steps", 5, "--learning-rate", 0.003))
    assert printed[-1] < printed[0]
    before, after = (transformers.AutoModel.from_pretrained(it).state_dict() for it in (checkpoint, tmp_path / "tuned"))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {f"layers.{layer}.block_sparse_moe.router.weight" for layer in range(2)}
    with pytest.raises(SystemExit):
        run("finetune.py", *arguments)


def test_generate(run, checkpoint):
    printed = run("generate.py", "--model", checkpoint, "--new-tokens", 3, "--rounds", 1, "--device", "cpu")
    rows = {name: cells for name, *cells in map(str.split, printed.splitlines()[-3:])}
    assert list(rows) == ["moe_kernels", "eager", "grouped_mm"]
    assert 0 < float(rows["moe_kernels"][-1]) < 1e-4


def test_raw_ops(run):
    assert "the fused operator agrees" in run("raw_ops.py")
