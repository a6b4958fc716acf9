import shutil
import subprocess
import sys
from pathlib import Path

import torch

import moe_kernels as mk


def test_a_library_that_cannot_load_says_how_to_rebuild(tmp_path):
    shutil.copytree(Path(mk.__file__).parent, tmp_path / "moe_kernels", ignore=shutil.ignore_patterns("*.so"))
    run = subprocess.run([sys.executable, "-c", "import moe_kernels"], cwd=tmp_path, capture_output=True, text=True)
    message = run.stderr.splitlines()[-1]
    assert message.startswith("ImportError") and "libmoe_kernels.so" in message
    assert torch.__version__ in message and "pip install" in message


def test_the_build_can_be_queried():
    info = mk.build_info()
    assert info["cpu_level"] in ("baseline", "avx2", "avx512")
    assert (info["cuda_version"] is None) == (info["architectures"] == [])
    assert (Path(mk.__file__).parent / "py.typed").exists()
