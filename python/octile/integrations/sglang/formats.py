"""Whether SGLang's tensors are what Octile reads. SGLang repacks some for its own kernels."""

import torch
from torch import Tensor

from octile._operands import BLOCK, ceil_div

OTHER_FORMAT = "not e4m3 in 128x128 blocks"


def is_quantized(data: Tensor, scales: Tensor | None, block_rows: int) -> bool:
    if scales is None or data.dtype != torch.float8_e4m3fn or scales.dtype != torch.float32:
        return False
    *leading, rows, columns = data.shape
    return scales.shape == (*leading, ceil_div(rows, block_rows), ceil_div(columns, BLOCK))


def is_weight(data: Tensor, scales: Tensor | None, block: list[int] | None) -> bool:
    return list(block or ()) == [BLOCK, BLOCK] and is_quantized(data, scales, BLOCK)
