"""SonicMoE's whole layer, router included, which is its fastest entry. It compiles and tunes at the first call."""

import torch

from ..contest import Call
from ..workload import Workload


def layer(work: Workload) -> Call:
    from sonicmoe import moe_TC_softmax_topk_layer

    def call() -> torch.Tensor:
        w_up, w_down = (parameter.permute(1, 2, 0) for parameter in work.parameters.values())
        stream = torch.cuda.current_stream().cuda_stream
        return moe_TC_softmax_topk_layer(
            work.x, work.router_weight, w_up, None, w_down, None, work.model.k, stream,
            is_inference_mode_enabled=not work.training, concat_layout=True,
        )[0]  # fmt: skip

    return call
