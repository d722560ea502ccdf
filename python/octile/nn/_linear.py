"""The dense and grouped linear layers."""

import math

import torch
from torch import Tensor
from torch.nn import Parameter

from octile.nn._autograd import fp8_linear
from octile.nn._layer import Layer, master_dtype, scales_of
from octile.nn._multiply import multiply, multiply_quantized, output_dtype, projections
from octile.nn._shared_input import SharedInput
from octile.nn._tensor_parallel import multiply_shards
from octile.nn._training.recipe import Recipe
from octile.nn._weights.distributed import is_dtensor
from octile.nn._weights.format import PLAIN_DTYPES, Format


def _check_input(call: str, x: Tensor, weight: Tensor, in_features: int) -> None:
    if x.ndim == 0 or x.shape[-1] != in_features:
        raise ValueError(
            f"{call}: input has shape {list(x.shape)}; "
            f"its last size must be in_features = {in_features}"
        )
    if x.dtype not in PLAIN_DTYPES:
        raise ValueError(
            f"{call}: input has dtype {x.dtype}; cast it to bfloat16, float16 or float32"
        )
    if x.device != weight.device:
        raise ValueError(
            f"{call}: input is on {x.device} but weight is on {weight.device}; move one"
        )


class Dense(Layer):
    """One product with `weight`, which may be transposed, plus `bias`."""

    weight: Tensor
    weight_scale_inv = scales_of("weight")
    bias: Parameter

    def forward(self, input: Tensor | SharedInput) -> Tensor:
        weight, format = self.weight, self._formats["weight"]
        inputs_axis = 0 if format.transposed else 1
        values = input.values if isinstance(input, SharedInput) else input
        _check_input("Linear", values, weight, weight.shape[inputs_axis])
        dtype = output_dtype(values)
        if isinstance(input, SharedInput) and torch.is_grad_enabled():
            [projection] = projections(weight, format, self.bias, self._recipe, weight)
            return fp8_linear(values, projection, None, dtype, input)
        if isinstance(input, SharedInput):
            rows = input.quantized(format.power_of_two)
            return multiply_quantized(rows, weight, format, self.bias, dtype)
        if is_dtensor(weight):
            recipe = self._recipe
            return multiply_shards(
                input, weight, self.bias, 1 - inputs_axis,
                lambda x, shard: multiply(x, shard, format, None, None, dtype, recipe, weight),
            )  # fmt: skip
        return self._multiply("weight", weight, input, self.bias, None, dtype)

    def extra_repr(self) -> str:
        rows, columns = self._held("weight").shape
        inputs, outputs = (rows, columns) if self._formats["weight"].transposed else (columns, rows)
        return (
            f"in_features={inputs}, out_features={outputs}, "
            f"bias={self.bias is not None}, trainable={self.trainable}"
        )


class Linear(Dense, torch.nn.Linear):
    """A `torch.nn.Linear` whose output and gradients are multiplied in FP8.

    The output has autocast's dtype, or else the input's.

    Args:
        dtype: That of the weight and the bias.
        trainable: If false, there is no master weight: `weight` is an `Fp8Weight`, whose scales
            are `weight_scale_inv`. Gradients still reach the input and the bias.
        recipe: The rule for scales, and how the weight's gradient is computed.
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
        recipe: Recipe | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, master_dtype("Linear", dtype))
        self._take_over({"weight": Format()})
        self._follow("Linear", recipe)
        if not trainable:
            self._freeze("weight")


class GroupedLinear(Layer):
    """One linear layer for each group of rows, such as the experts of a mixture.

    `weight` is `[num_groups, out_features, in_features]` and `bias` `[num_groups, out_features]`.
    The other arguments are as in `Linear`.
    """

    weight_scale_inv = scales_of("weight")
    bias: Parameter | None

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
        recipe: Recipe | None = None,
    ) -> None:
        super().__init__()
        self.num_groups, self.in_features, self.out_features = num_groups, in_features, out_features
        shape, dtype = (num_groups, out_features, in_features), master_dtype("GroupedLinear", dtype)
        self.weight = Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.register_parameter(
            "bias", Parameter(self.weight.new_empty(shape[:2])) if bias else None
        )
        self.reset_parameters()
        self._take_over({"weight": Format()})
        self._follow("GroupedLinear", recipe)
        if not trainable:
            self._freeze("weight")

    def reset_parameters(self) -> None:
        """Draws weight and bias from the distribution that `torch.nn.Linear` uses."""
        bound = 1 / math.sqrt(max(self.in_features, 1))
        for parameter in self.parameters(recurse=False):
            torch.nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: Tensor, offsets: Tensor) -> Tensor:
        """Multiplies `input` `[M, in_features]`, whose rows are sorted by group.

        `offsets` are the groups' end rows, as int32 on the input's device, and are never read on
        the host. Rows past the last group give zeros and get a zero gradient.
        """
        call, weight = "GroupedLinear", self.weight
        _check_input(call, input, weight, self.in_features)
        if input.ndim != 2:
            raise ValueError(f"{call}: input has shape {list(input.shape)}; flatten it to [M, K]")
        if not isinstance(offsets, Tensor):
            raise TypeError(f"{call}: offsets is a {type(offsets).__name__}; it must be a tensor")
        if offsets.shape != (self.num_groups,) or offsets.dtype != torch.int32:
            raise ValueError(
                f"{call}: offsets is {offsets.dtype} {list(offsets.shape)}; "
                f"it must be int32 [{self.num_groups}], the end row of each group"
            )
        return self._multiply("weight", weight, input, self.bias, offsets, output_dtype(input))

    def extra_repr(self) -> str:
        return (
            f"num_groups={self.num_groups}, in_features={self.in_features}, "
            f"out_features={self.out_features}, bias={self.bias is not None}, "
            f"trainable={self.trainable}"
        )
