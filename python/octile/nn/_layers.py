"""The public layers."""

import math

import torch
from torch import Tensor

from octile.nn._autograd import fp8_linear
from octile.nn._weights import PLAIN_DTYPES, SCALES, WeightedLayer


def _check_input(call: str, layer: WeightedLayer, x: Tensor) -> None:
    if x.ndim == 0 or x.shape[-1] != layer.in_features:
        raise ValueError(
            f"{call}: input has shape {list(x.shape)}; "
            f"its last size must be in_features = {layer.in_features}"
        )
    if x.dtype not in PLAIN_DTYPES:
        raise ValueError(
            f"{call}: input has dtype {x.dtype}; cast it to bfloat16, float16 or float32"
        )
    if x.device != layer.weight.device:
        raise ValueError(
            f"{call}: input is on {x.device} but weight is on {layer.weight.device}; move one"
        )


class Linear(WeightedLayer):
    """`torch.nn.Linear` with the output and both gradients multiplied in FP8.

    The output has autocast's dtype, or else the input's.

    Args:
        dtype: That of the master weight and the bias.
        trainable: If false, there is no master weight: the layer holds e4m3 `weight` and its
            128x128 scales, `weight_scale_inv`. Gradients still reach the input and the bias.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        trainable: bool = True,
    ) -> None:
        super().__init__((out_features, in_features), bias, device, dtype, trainable)

    def forward(self, input: Tensor) -> Tensor:
        _check_input("Linear", self, input)
        if input.ndim == 2:
            return fp8_linear(input, self.weight, self.weight_scale_inv, self.bias, None)
        leading = input.shape[:-1]
        rows = input.reshape(math.prod(leading), self.in_features)
        output = fp8_linear(rows, self.weight, self.weight_scale_inv, self.bias, None)
        return output.view(*leading, self.out_features)


class GroupedLinear(WeightedLayer):
    """One linear layer for each group of rows, such as the experts of a mixture.

    `weight` is `[num_groups, out_features, in_features]` and `bias` `[num_groups, out_features]`.
    The other arguments are as in `Linear`.
    """

    def __init__(
        self,
        num_groups: int,
        in_features: int,
        out_features: int,
        bias: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        trainable: bool = True,
    ) -> None:
        super().__init__((num_groups, out_features, in_features), bias, device, dtype, trainable)
        self.num_groups = num_groups

    def forward(self, input: Tensor, offsets: Tensor) -> Tensor:
        """Multiplies `input` `[M, in_features]`, whose rows are sorted by group.

        `offsets` are the groups' end rows, as int32 on the input's device, and are never read on
        the host. Rows past the last group give zeros and get a zero gradient.
        """
        call = "GroupedLinear"
        _check_input(call, self, input)
        if input.ndim != 2:
            raise ValueError(f"{call}: input has shape {list(input.shape)}; flatten it to [M, K]")
        if not isinstance(offsets, Tensor):
            raise TypeError(f"{call}: offsets is a {type(offsets).__name__}; it must be a tensor")
        if offsets.shape != (self.num_groups,) or offsets.dtype != torch.int32:
            raise ValueError(
                f"{call}: offsets is {offsets.dtype} {list(offsets.shape)}; "
                f"it must be int32 [{self.num_groups}], the end row of each group"
            )
        return fp8_linear(input, self.weight, self.weight_scale_inv, self.bias, offsets)

    def extra_repr(self) -> str:
        return f"num_groups={self.num_groups}, {super().extra_repr()}"


def adopt(layer: torch.nn.Module) -> Linear:
    """Turns a `torch.nn.Linear` into a trainable `Linear`.

    The object stays the same, and so do its parameters, its hooks and every reference to it.
    """
    layer.__class__ = Linear
    layer.register_buffer(SCALES, None)
    assert isinstance(layer, Linear)
    return layer
