"""What surrounds the products on a GPU: start-up, host time, and the quantizers."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import octile
from octile._bench import peers
from octile._measure import workloads
from octile._measure.shape import parse_shape
from octile._measure.timing import Batch, race
from octile.compat import deep_gemm

_ROWS, _COLUMNS = 8192, 7168
# So small that the host is slower than the GPU.
_LAYER_SHAPES = (
    "16x256x512", "wgrad:128x256x256", "masked:2x16x256x512", "contiguous:2x16x256x512",
    "batched:2x16x256x512", "k_grouped:2x128x128x100",
)  # fmt: skip


def _host_us(call: Callable[[], object], calls: int = 1) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - started) * 1e6 / calls


def _eager_us(call: Callable[[], object]) -> float:
    return statistics.median(_host_us(call, 300) for _ in range(9))


def _host_times(device: torch.device) -> Iterator[str]:
    """Its first line is true only if this process has not used Octile on the GPU yet."""

    def product(m: int, n: int, k: int) -> Callable[[], object]:
        a, b = (torch.ones(rows, k, device=device).to(torch.float8_e4m3fn) for rows in (m, n))
        a_scales = torch.ones(m, k // 128, device=device)
        b_scales = torch.ones(n // 128, k // 128, device=device)
        out = a.new_empty((m, n), dtype=torch.bfloat16)
        return lambda: octile.gemm((a, a_scales), (b, b_scales), out=out)

    small = product(16, 256, 512)
    yield f"first call in the process: {_host_us(small) / 1e3:.1f} ms"
    firsts = [_host_us(product(m, n, 2048)) for m in (3, 70, 500, 3000) for n in (640, 2048, 4096)]
    usual, slowest = statistics.median(firsts), max(firsts)
    yield f"first call on a new shape: {usual:.0f} us, and at most {slowest:.0f} us"
    yield f"host time of an eager call: {_eager_us(small):.1f} us"
    for shape in _LAYER_SHAPES:
        if call := peers.deep_gemm_call(deep_gemm, workloads.build(parse_shape(shape), device)):
            eager = _eager_us(functools.partial(call, 0))
            yield f"through the DeepGEMM layer, {shape}: {eager:.1f} us"


def _quantizers(device: torch.device) -> Iterator[str]:
    inputs = [torch.randn(_ROWS, _COLUMNS, device=device, dtype=torch.bfloat16) for _ in range(3)]
    ends = torch.linspace(_ROWS / 32 - 7, _ROWS, 32, device=device).int()
    residual, weight = inputs[0].clone(), inputs[0][0].clone()
    kept: dict[int, object] = {}  # so that calls do not take turns on one output, inside L2
    # Each with the bytes that it moves for an element.
    cases: dict[str, tuple[Callable[[Tensor], object], float]] = {
        "copy": (torch.clone, 4),
        "quantize 1x128": (octile.quantize, 3),
        "quantize 128x128": (lambda x: octile.quantize(x, (128, 128)), 3),
        "transposed 1x128": (octile.quantize_transposed, 3),
        "with transpose 1x128": (octile.quantize_with_transpose, 4),
        "with transpose 128x128": (lambda x: octile.quantize_with_transpose(x, (128, 128)), 4),
        "with transpose, 32 groups": (lambda x: octile.quantize_with_transpose(x, offsets=ends), 4),
        "RMSNorm": (lambda x: octile.rms_norm_quantize(x, weight), 3),
        "add and RMSNorm": (lambda x: octile.add_rms_norm_quantize(x, residual, weight), 7),
        "SwiGLU": (octile.gate_quantize, 2.5),
    }

    def batch(call: Callable[[Tensor], object]) -> Batch:
        return Batch(lambda i: kept.update({i: call(inputs[i])}), len(inputs), 100, on_gpu=True)

    times = race({name: batch(call) for name, (call, _) in cases.items()})
    rates = {name: size * _ROWS * _COLUMNS / times[name] / 1e6 for name, (_, size) in cases.items()}
    for name, rate in rates.items():
        share = rate / rates["copy"]
        size = f"{_ROWS}x{_COLUMNS}"
        yield f"{name}, {size}: {times[name]:.1f} us, {rate:.2f} TB/s, {share:.0%} of copy"


def measure(device: torch.device) -> Iterator[str]:
    yield from _host_times(device)
    yield from _quantizers(device)
