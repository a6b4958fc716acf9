import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_expert_parallel_example_learns_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = [ROOT / "examples" / "expert_parallel.py", "--device=cpu", "--width=8", "--tokens=64", "--steps=30"]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": path}
    output = subprocess.check_output(
        [*torchrun, "--nproc-per-node=2", *script], env=environment, text=True, timeout=300
    )
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert len(losses) == 4 and losses[-1] < losses[0] / 2
