"""What runs in front of a product while it is timed.

In a model, a product follows another library's kernel, and what counts is the time from that
kernel's end to the product's. Back to back, a library hides that time behind its own previous call.
"""

import enum
import functools
import itertools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from octile._measure import glue
from octile._measure.workloads import Workload
from octile._operands import Quantized

# The rows and columns of a quantizer that is too small to dilute a product's time.
_SMALL_QUANTIZER = 16, 4096


class Context(enum.Enum):
    EARLY_RELEASE = "early-release"  # behind a kernel that lets its successor start early
    ORDINARY = "ordinary"  # behind a kernel that knows nothing of dependent launch
    BACK_TO_BACK = "back-to-back"


def default_contexts(device: torch.device) -> list[Context]:
    """Those of a model, as far as the device has them. A CPU has no launches to overlap."""
    if device.type != "cuda":
        return [Context.BACK_TO_BACK]
    if glue.obstacle(device):
        return [Context.ORDINARY]
    return [Context.EARLY_RELEASE, Context.ORDINARY]


def kernel_in_front(context: Context, work: Workload) -> Callable[[], object]:
    """The quantizer that makes `work.a`, if the workload has kept its rows, or a small one."""
    rows = work.unquantized_a
    return quantizer_in_front(context, work.out.device, None if rows is None else (rows, work.a))


def quantizer_in_front(
    context: Context, device: torch.device, tensors: tuple[Tensor, Quantized] | None = None
) -> Callable[[], object]:
    """`tensors` are its input and its output. By default they are small, and its own."""
    if context is Context.BACK_TO_BACK:
        return lambda: None
    if obstacle := glue.obstacle(device):
        if context is Context.EARLY_RELEASE:
            raise ValueError(f"the context {context.value} is not available: {obstacle}")
        return torch.zeros(1024, device=device).neg_
    if tensors is None:
        rows = torch.randn(_SMALL_QUANTIZER, device=device, dtype=torch.bfloat16)
        tensors = rows, glue.new_quantized(*_SMALL_QUANTIZER, device)
    launch = functools.partial(glue.quantize, *tensors, context is Context.EARLY_RELEASE)
    launch()  # compiles and loads it, which must not happen while a graph is captured
    return launch


def behind(
    kernels: Iterable[Callable[[], object]], run: Callable[[int], object]
) -> Callable[[int], object]:
    """Puts one of the kernels in front of each call, taking them in turn."""
    turns = itertools.cycle(kernels)

    def run_both(copy: int) -> None:
        next(turns)()
        run(copy)

    return run_both
