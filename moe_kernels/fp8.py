"""Expert weights in e4m3 with one fp32 scale for each 128 x 128 block, as DeepSeek-V3 and Qwen3 checkpoints ship."""

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 128
_LARGEST = torch.finfo(torch.float8_e4m3fn).max


@torch.no_grad()
def quantize_fp8(w: Tensor) -> tuple[Tensor, Tensor]:
    """Quantises `w` [E, out, in]. Returns float8 [E, out, in] and fp32 scales [E, ⌈out / 128⌉, ⌈in / 128⌉].

    A weight is its float8 value times its block's scale, which checkpoints call `weight_scale_inv`.
    """
    if w.dim() != 3 or not w.is_floating_point():
        raise ValueError(f"quantize_fp8: w must be floats of shape [experts, out, in], got {w.dtype} {list(w.shape)}")
    values = torch.empty(w.shape, dtype=torch.float8_e4m3fn, device=w.device)
    scales = []
    for expert, matrix in enumerate(w):  # one at a time: all of them in fp32 may not fit
        largest = F.max_pool2d(matrix.float().abs()[None], BLOCK, ceil_mode=True)[0]
        scales.append(largest.clamp(min=1e-30) / _LARGEST)
        values[expert] = (matrix / _spread(scales[-1], matrix.shape)).clamp(-_LARGEST, _LARGEST)
    return values, torch.stack(scales)


def dequantize_fp8(values: Tensor, scales: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The weights that `quantize_fp8`'s results stand for."""
    return (values.float() * _spread(scales, values.shape)).to(dtype)


def _spread(scales: Tensor, shape: torch.Size) -> Tensor:
    return scales.repeat_interleave(BLOCK, -2).repeat_interleave(BLOCK, -1)[..., : shape[-2], : shape[-1]]
