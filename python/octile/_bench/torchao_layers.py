"""torchao's blockwise FP8 training layer, as a contender in `train_mlp`.

It has the same scale blocks as Octile's, with Triton's quantizers and cuBLAS's products. It runs
eagerly, since torch 2.11 cannot compile its product with `fullgraph=True`. torchao's grouped layer
is left out: it reads the groups' sizes on the host, so no graph can hold its step.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional

from octile._measure.shape import TrainShape
from octile._operands import BLOCK


def _product() -> Any | None:
    """What `Float8BlockwiseLinear` calls. It takes any weight, so the contenders can share one."""
    try:
        module = importlib.import_module("torchao.prototype.blockwise_fp8_training.linear")
    except (ImportError, AttributeError, RuntimeError):  # absent, or made for another torch
        return None
    return getattr(module, "fp8_blockwise_mm", None)


def contenders(shape: TrainShape, *weights: Tensor) -> dict[str, Callable[..., Tensor]]:
    """The layer, or nothing where torchao cannot run. `weights` are gate and up, and down."""
    has_whole_blocks = all(n % BLOCK == 0 for n in (shape.tokens, shape.hidden, shape.intermediate))
    if shape.op != "train_mlp" or not has_whole_blocks or not weights[0].is_cuda:
        return {}
    if (product := _product()) is None:
        return {}

    def linear(x: Tensor, weight: Tensor) -> Any:
        use_triton = False  # the layer's default, for the products
        return product.apply(x, weight, BLOCK, x.dtype, use_triton)

    def mlp(gate_up: Tensor, down: Tensor, x: Tensor) -> Any:
        gate, up = linear(x, gate_up).chunk(2, 1)
        return linear(functional.silu(gate) * up, down)

    return {"torchao": functools.partial(mlp, *weights)}
