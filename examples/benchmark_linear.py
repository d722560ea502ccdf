"""Forward plus backward of one Linear, BF16 against FP8: time, memory and accuracy."""

import argparse
import copy
import functools

import torch
from timing import Call, median_us
from torch import Tensor
from torch.nn import Module

from octile import convert


def forward_and_backward(layer: Module, x: Tensor, grad: Tensor) -> dict[str, Tensor]:
    with torch.autocast(x.device.type, torch.bfloat16, enabled=x.dtype == torch.bfloat16):
        y = layer(x)
    leaves = {"input": x, **dict(layer.named_parameters())}
    gradients = torch.autograd.grad(y, list(leaves.values()), grad)
    named = zip((f"{name} gradient" for name in leaves), gradients, strict=True)
    return {"output": y.detach(), **dict(named)}


def peak_megabytes(step: Call) -> float:
    """The most that a step holds beyond its parameters, input and output gradient."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def decibels(actual: Tensor, exact: Tensor) -> float:
    return float(20 * torch.log10(exact.norm() / (actual.float() - exact).norm()))


def compare(plain: torch.nn.Linear, x: Tensor, grad: Tensor) -> None:
    layers = {"BF16": plain, "FP8": convert(copy.deepcopy(plain), trainable=True)}
    steps = {
        name: functools.partial(forward_and_backward, layer, x, grad)
        for name, layer in layers.items()
    }
    times = median_us(steps, repeats=10, on_gpu=x.is_cuda)
    exact = forward_and_backward(copy.deepcopy(plain).float(), x.float(), grad.float())

    bias = "no bias" if plain.bias is None else "bias"
    print(f"{plain.weight.dtype} parameters, {bias}: FP8 is {times['BF16'] / times['FP8']:.2f}x")
    for name, step in steps.items():
        memory = f", peak {peak_megabytes(step):.0f} MB" if x.is_cuda else ""
        errors = (f"{key} {decibels(value, exact[key]):.1f} dB" for key, value in step().items())
        print(f"  {name:>4}: {times[name]:.0f} us{memory}; {', '.join(errors)}", flush=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--inputs", type=int, default=7168)
    parser.add_argument("--outputs", type=int, default=4096)
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    random = functools.partial(torch.randn, dtype=torch.bfloat16, device=options.device)
    x = random(options.tokens, options.inputs, requires_grad=True)
    grad = random(options.tokens, options.outputs)
    for dtype, bias in ((torch.bfloat16, True), (torch.bfloat16, False), (torch.float32, True)):
        compare(torch.nn.Linear(options.inputs, options.outputs, bias, x.device, dtype), x, grad)


if __name__ == "__main__":
    main()
