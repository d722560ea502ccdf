"""Quantize, multiply, and print the error and the speed."""

import argparse
import itertools
import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

import octile
from octile._cli.checkpoint import linear_weights
from octile._cli.common import CommandError, add_device_argument, choose_device, positive
from octile._measure.feasibility import require_memory, require_within_limits
from octile._measure.shape import Shape
from octile._measure.timing import Batch
from octile._runtime.text import counted, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        help="a safetensors file, a folder of them, or a Hugging Face name, whose linear layers "
        "are run (default: generated weights)",
    )
    parser.add_argument("--layers", type=positive, help="run only the first this many layers")
    parser.add_argument(
        "--tokens",
        type=positive,
        help="rows of generated activations (default: 4096 on a GPU, 128 on the CPU)",
    )
    add_device_argument(parser)


def _generated_weights(on_gpu: bool) -> Iterator[tuple[str, Tensor]]:
    shrink = 1 if on_gpu else 4
    for name, n, k in (("up", 4096, 7168), ("down", 7168, 2048)):
        yield f"generated.{name}", torch.randn(n // shrink, k // shrink, dtype=torch.bfloat16)


def _relative_error(result: Tensor, exact: Tensor) -> float:
    return float((result.double() - exact).norm() / exact.norm().clamp_min(1e-300))


def _worst(errors: Iterable[float]) -> float:
    """NaN is worse than any number, though `max` alone would pass it over."""
    return max(errors, key=lambda error: (math.isnan(error), error))


def _check_size(m: int, n: int, k: int, device: torch.device) -> None:
    shape = Shape("dense", 1, m, n, k)
    try:
        require_within_limits(shape)
        # Most of it is the float64 forms in `_run_layer`.
        require_memory(shape, 19 * (m + n) * k + 30 * m * n, device)
    except ValueError as error:
        raise CommandError(f"with {m} tokens, {error}") from None


def _run_layer(weight: Tensor, tokens: int) -> tuple[float, float, float]:
    """Returns the quantization error, the arithmetic's error, and the time in microseconds."""
    x = torch.randn(tokens, weight.shape[1], device=weight.device, dtype=torch.bfloat16)
    xq = octile.quantize(x)
    wq = octile.quantize(weight, block=(128, 128))
    y = octile.gemm(xq, wq, out_dtype=torch.float32)

    x_seen, w_seen = (octile.dequantize(q, out_dtype=torch.float32).double() for q in (xq, wq))
    out = torch.empty_like(y, dtype=torch.bfloat16)
    batch = Batch(lambda _: octile.gemm(xq, wq, out=out), 1, 50, weight.is_cuda)
    return (
        _relative_error(y, x.double() @ weight.double().T),
        _relative_error(y, x_seen @ w_seen.T),
        min(batch.us_per_call(1) for _ in range(3)),
    )


def run(arguments: argparse.Namespace) -> None:
    device, description = choose_device(arguments.device)
    on_gpu = device.type == "cuda"
    tokens = arguments.tokens or (4096 if on_gpu else 128)
    torch.manual_seed(0)
    weights = linear_weights(arguments.model) if arguments.model else _generated_weights(on_gpu)
    first = next(weights, None)
    if first is None:
        raise CommandError(f"{arguments.model} has no linear layers")

    print(f"Running on {description}, with {tokens} tokens.")
    print("Errors are relative to FP64 on the original values (fp8), and on the quantized (gemm).")
    print(
        f"{'layer':<40}{'N':>7}{'K':>7}{'fp8 error':>11}{'gemm error':>12}{'us':>10}{'TFLOPS':>9}"
    )
    rows, not_finite = [], []
    for name, weight in itertools.islice(itertools.chain([first], weights), arguments.layers):
        n, k = weight.shape
        _check_size(tokens, n, k, device)
        fp8_error, gemm_error, us = _run_layer(weight.to(device), tokens)
        rows.append((fp8_error, gemm_error, us, 2 * tokens * n * k))
        if not weight.isfinite().all():
            not_finite.append(printable(name))
        print(
            f"{printable(name)[-39:]:<40}{n:>7}{k:>7}{fp8_error:>11.4f}{gemm_error:>12.1e}{us:>10.1f}"
            f"{rows[-1][3] / us / 1e6:>9.4g}",
            flush=True,
        )
    fp8_errors, gemm_errors, times, operations = zip(*rows, strict=True)
    print(
        f"{counted(len(rows), 'layer')}: worst fp8 error {_worst(fp8_errors):.4f}, "
        f"worst gemm error {_worst(gemm_errors):.1e}, {sum(times) / 1e3:.2f} ms in all, "
        f"{sum(operations) / sum(times) / 1e6:.4g} TFLOPS"
    )
    if not_finite:
        print(f"The weights hold NaN or infinity in: {', '.join(not_finite)}")
